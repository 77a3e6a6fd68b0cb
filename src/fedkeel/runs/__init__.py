"""Opening a run, its loop of rounds, and its result."""
