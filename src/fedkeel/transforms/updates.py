"""The `[updates]` table."""

from dataclasses import dataclass
from typing import Literal

from fedkeel.core.options import IgnoredOption, Options, Positive, Ratio
from fedkeel.core.transform import Pipeline
from fedkeel.transforms.clipping import Clip, Normalise
from fedkeel.transforms.compression import Float16, TopK


@dataclass(frozen=True, kw_only=True)
class Updates(Options):
    """What is done to each upload of each client, in the order of the keys.

    Args:
        clip: A bound on its norm, which the server enforces too.
        normalize: A norm to give it, or `true` for 1. A zero update stays zero.
        compress: `topk` sends the largest numbers, and the rest later (error feedback).
        keep: The share of the numbers that `topk` sends.
        secure: [Secure aggregation](secure-aggregation.md): the server gets only the sum of the replies. A simulation
            rounds and adds them in the same way.
    """

    clip: Positive | None = None
    normalize: Positive | bool = False
    compress: Literal["none", "float16", "topk"] = "none"
    keep: Ratio = 0.1
    secure: bool | None = None

    def check(self) -> None:
        if self.clip is not None and self.normalize:
            raise IgnoredOption("clip", "would be ignored beside normalize, which sets every update's norm.")

    def pipeline(self) -> Pipeline:
        pipeline = Pipeline()
        received_bound = _same_bound
        if self.compress == "float16":
            pipeline = Pipeline((Float16(),))
        elif self.compress == "topk":
            top_k = TopK(self.keep)
            pipeline = Pipeline((top_k,))
            received_bound = top_k.received_bound
        if self.clip is not None:
            return pipeline.including(Clip(self.clip, received_bound))
        if self.normalize:
            return pipeline.including(Normalise(float(self.normalize), received_bound))
        return pipeline


def _same_bound(bound: float, width: int) -> float:
    return bound
