"""An optional C kernel for stacks of Linear layers and convolutions, which runs free of the interpreter's lock."""
