"""Robust rules. Each named subclass of `Rule` in this package is a choice for `[aggregator]`."""
