"""Reading rows, and dealing them out to clients."""
