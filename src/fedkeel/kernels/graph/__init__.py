"""Hand-written passes in C for residual networks and LSTMs, whose layers are more than a plain chain."""
