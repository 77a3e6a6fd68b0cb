"""The `[privacy]` table, and the clipping that bounds what one client can do to a round."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field

from fedkeel.core.moves import Moves
from fedkeel.core.options import OptionError, Options, Positive

NOISE_RANGE = (0.01, 1e5)


@dataclass(frozen=True, kw_only=True)
class Privacy(Options):
    """Differential privacy for all of one client's training rows together.

    Args:
        epsilon: The budget. Alone, it sets the least noise that lasts for the `horizon`.
        noise: The noise's standard deviation, as a multiple of `clip`. Alone, the run has no budget and reports
            what it spends.
        delta: The run warns unless this is under one over the number of clients.
        clip: The bound on the norm of all of a client's updates together.
        at: Who adds the noise.
        secret: Draw the noise and the cohorts from the system's entropy, and not from the seed. Set this before you
            publish a model. A deployment always does.
        public_summaries: Your word that the fitted preprocessing may be disclosed.
    """

    epsilon: Positive | None = None
    noise: Annotated[float, Field(ge=NOISE_RANGE[0], le=NOISE_RANGE[1])] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    clip: Positive = 1.0
    at: Literal["server", "client"] = "server"
    secret: bool = False
    public_summaries: bool = False

    def check(self) -> None:
        if self.epsilon is None and self.noise is None:
            raise OptionError("epsilon", "is required, unless privacy.noise sets the noise level.")


def clip_together(uploads: Mapping[str, Moves], bound: float) -> dict[str, Moves]:
    """All of a client's uploads are one vector, whose norm is then at most `bound`."""
    if not uploads:
        return {}
    norms = torch.linalg.vector_norm(torch.stack([moves.norms() for moves in uploads.values()]), dim=0)
    # A norm that overflowed must leave the row spoilt, and not quietly zero.
    factors = torch.where(norms.isfinite(), (bound / norms).clamp_(max=1), torch.nan)
    return {name: moves.scaled(factors) for name, moves in uploads.items()}
