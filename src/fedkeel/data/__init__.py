"""Reading rows, partitioning them among clients, and preprocessing them."""
