"""A site's policy: the settings with which it protects its rows. They are in its own file, and in no message."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fedkeel.core.options import Count, Options, Positive

DEFAULT_MIN_ROWS = 10

KEPT_FOR_GOOD = "runs/privacy.json and records/ for good: they hold the privacy that you have spent, and your audit log"

TEMPLATE = """
# What follows is this site's policy. No coordinator can change it. Restart the site after you do.

# This site summarises, trains on and scores no fewer rows than this.
# min_rows = 10

# With true, each run waits until you approve its settings with: fedkeel deploy approve .
# approve_runs = false

# With true, it takes part only in runs with secure aggregation.
# require_secure = false

# It adds its update to no secure sum of fewer sites than this.
# min_sites = 3

# With any of these three, it takes part only in runs in which it adds noise of its own.
# privacy_unit = "row"
# max_epsilon = 3.0
# max_delta = 1e-5

# Where it adds noise: its budget for all runs together. Without it, every new run may spend privacy.epsilon again.
# total_epsilon = 8.0

# At the end of a run it sends histograms of its held-out rows' scores, in which a bin may hold a single row.
# With false it sends none, and the final scores and the threshold do without its rows.
# final_scores = true

# With false it refuses runs with local.class_weight = "balanced", which ask for each class's count.
# class_counts = true

# It reads no larger request than this.
# max_request_mb = 16384
"""


@dataclass(frozen=True, kw_only=True)
class Limits(Options):
    """The optional keys of `site.toml`.

    Args:
        min_rows: The site summarises, trains on and scores no fewer rows than this.
        total_epsilon: Its privacy budget for all runs together. Without it, each run has only its own.
        final_scores: Whether it sends the sums and histograms of the final scores.
        class_counts: Whether it takes part in runs that ask for each class's count to balance the loss.
        approve_runs: Each run waits until the site's operator has approved its settings.
        require_secure: It takes part only in runs with `updates.secure`.
        min_sites: The fewest sites in a secure sum to which it adds.
        privacy_unit: It takes part only in runs in which it adds noise of its own, with this `privacy.unit`.
        max_epsilon: Likewise, with a `privacy.epsilon` of at most this.
        max_delta: Likewise, with a `privacy.delta` of at most this.
        max_request_mb: The largest request that it reads, in MiB.
    """

    min_rows: Count = DEFAULT_MIN_ROWS
    total_epsilon: Positive | None = None
    final_scores: bool = True
    class_counts: bool = True
    approve_runs: bool = False
    require_secure: bool = False
    min_sites: Annotated[int, Field(ge=3, le=1000)] = 3
    privacy_unit: Literal["row", "client"] | None = None
    max_epsilon: Positive | None = None
    max_delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    max_request_mb: Count = 16384
