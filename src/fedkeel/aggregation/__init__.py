"""The mathematics of combining updates: the weighted mean and the robust rules."""
