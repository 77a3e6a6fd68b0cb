"""The clients' side of a round: their state, their local update and their upload."""
