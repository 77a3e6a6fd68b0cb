"""An optional C kernel for stacks of Linear layers, which runs free of the interpreter's lock."""
