"""Comparing variants of an experiment, and tuning them."""
