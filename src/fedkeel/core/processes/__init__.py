"""Forked workers, which share neither the interpreter's lock nor the global generators."""
