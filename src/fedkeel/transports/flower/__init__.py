"""The parts of `fedkeel.flower.Strategy`: the server's side of a round, for clients that are somebody else's code."""
