"""Choosing a rate."""

from functools import cache


def best_rate(cost, first, lowest=0.001, highest=10.0):
    """Halve the rate, or else double it, for as long as that lowers its cost."""
    cost, rate = cache(cost), first
    for factor in (0.5, 2):
        while lowest <= rate * factor <= highest and cost(rate * factor) < cost(rate):
            rate *= factor
    return rate
