"""One round, from sampling to the server step. It exists once, for every algorithm and engine."""
