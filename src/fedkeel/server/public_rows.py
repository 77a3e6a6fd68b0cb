"""Unlabelled rows that the server holds, and the batches that an algorithm takes of them."""

from collections.abc import Callable
from dataclasses import dataclass

from fedkeel.core import streams
from fedkeel.core.arrays import Ints
from fedkeel.core.trees import Tree


@dataclass(frozen=True)
class PublicRows:
    """`take` gives the inputs of some of the `count` rows, as the model takes them. `digest` is a hash of all."""

    count: int
    take: Callable[[Ints], Tree]
    digest: str

    def batch(self, size: int, key: int) -> Tree:
        """Distinct rows, drawn anew for each key."""
        return self.take(streams.generator(key).choice(self.count, min(size, self.count), replace=False))
