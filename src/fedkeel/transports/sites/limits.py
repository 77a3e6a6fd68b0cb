"""The settings with which a site protects its rows. They are in its own file, and in no message."""

from dataclasses import dataclass

from fedkeel.core.options import Count, Options, Positive

DEFAULT_MIN_ROWS = 10


@dataclass(frozen=True, kw_only=True)
class Limits(Options):
    """The optional keys of `site.toml`.

    Args:
        min_rows: The site summarises, trains on and scores no fewer rows than this.
        total_epsilon: Its privacy budget for all runs together. Without it, each run has only its own.
    """

    min_rows: Count = DEFAULT_MIN_ROWS
    total_epsilon: Positive | None = None
