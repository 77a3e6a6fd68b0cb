"""Faults to train against. Each named subclass of `Attack` in this package is a choice for `[attack]`."""
