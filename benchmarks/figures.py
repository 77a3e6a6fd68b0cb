"""Figures over seeds, as the tables show them."""

import statistics


def percent(shares):
    """The mean and, of several, the sample's standard deviation."""
    values = [100 * share for share in shares]
    if len(values) < 2:
        return f"{values[0]:.1f}" if values else "-"
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"


def band(shares):
    """A standard deviation either side of the mean."""
    mean, spread = statistics.mean(shares), statistics.stdev(shares) if len(shares) > 1 else 0
    return mean - spread, mean + spread


def is_ahead(shares, others):
    return band(shares)[0] > band(others)[1]
