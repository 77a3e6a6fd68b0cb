"""Any module's whole step, traced to a graph of PyTorch's operations and compiled for this processor.

`tracing` records the forward and backward passes, and `lowering` turns each operation into the few kinds of node of
`nodes`, `products` and `calls`. `schedule` lays their results out and fuses them into instructions, for which `loops`
writes C. A `program` is those instructions, compiled, and `kernel` trains with it.
"""
