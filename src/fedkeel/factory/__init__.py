"""Building the problem that an experiment describes."""
