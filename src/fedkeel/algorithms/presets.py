"""Settings that an algorithm recommends together, under one name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from fedkeel.core.algorithm import Algorithm


@dataclass(frozen=True, kw_only=True)
class WithPreset(Algorithm):
    """An algorithm whose published rule needs other settings on a neural network.

    Args:
        preset: `network` gives [the settings for neural networks](algorithms.md#presets-for-networks) to the keys that
            you leave out.
    """

    network_keys: ClassVar[Mapping[str, Any]]

    preset: Literal["network"] | None = None

    def check(self) -> None:
        for key, value in self.network_keys.items() if self.preset else ():
            if getattr(self, key) is None:
                object.__setattr__(self, key, value)

    def server_defaults(self) -> dict[str, float | bool]:
        return {"momentum": 0.85, "lookahead": True} if self.preset else {}
