"""The `[graph]` table: who sends models to whom. Links go both ways."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedkeel.core import streams
from fedkeel.core.arrays import Ints
from fedkeel.core.options import Count, OptionError, Options, nearest

MOST_LINKS = 5_000_000
_RANDOM_ATTEMPTS = 200


@dataclass(frozen=True, kw_only=True)
class Graph(Options, ABC):
    @abstractmethod
    def join(self, nx: Any, ids: Sequence[str], seed: int) -> Any:
        """A networkx graph on the positions of these ids."""

    def _check_size(self, links: int) -> None:
        if links > MOST_LINKS:
            raise OptionError("graph", f"would have {links:,} links; the limit is {MOST_LINKS:,}. Use a sparser one.")

    def neighbours(self, ids: Sequence[str], seed: int) -> list[Ints]:
        import networkx as nx

        if len(ids) < 2:
            raise OptionError("algorithm", "is peer to peer, and there is only one client.")
        graph = self.join(nx, ids, seed)
        if len(parts := sorted(nx.connected_components(graph), key=len)) > 1:
            cut_off = ", ".join(ids[client] for client in sorted(parts[0])[:10])
            other = ids[min(parts[-1])]
            raise OptionError("graph", f"falls into {len(parts)} parts: no path leads from {cut_off} to {other}.")
        return [np.array(sorted(graph[client]), np.int64) for client in range(len(ids))]


@dataclass(frozen=True, kw_only=True)
class Complete(Graph):
    """Every client is linked to every other."""

    name = "complete"

    def join(self, nx: Any, ids: Sequence[str], seed: int) -> Any:
        self._check_size(len(ids) * (len(ids) - 1) // 2)
        return nx.complete_graph(len(ids))


@dataclass(frozen=True, kw_only=True)
class Ring(Graph):
    """Each client is linked to the one before it and the one after it."""

    name = "ring"

    def join(self, nx: Any, ids: Sequence[str], seed: int) -> Any:
        return nx.cycle_graph(len(ids))


@dataclass(frozen=True, kw_only=True)
class RandomGraph(Graph):
    """A connected graph in which each client has `degree` random links.

    Args:
        degree: Links for each client, drawn from the seed.
    """

    name = "random"
    degree: Count = 4

    def join(self, nx: Any, ids: Sequence[str], seed: int) -> Any:
        n = len(ids)
        if self.degree >= n or n * self.degree % 2:
            why = f"should be under the number of clients, {n}" if self.degree >= n else f"is odd, as {n} clients are"
            raise OptionError("graph.degree", f"{why}, so no such graph exists.")
        self._check_size(n * self.degree // 2)
        # Drawing a dense regular graph directly can take very long.
        sparse = min(self.degree, n - 1 - self.degree)
        for attempt in range(_RANDOM_ATTEMPTS):
            graph = nx.random_regular_graph(sparse, n, seed=streams.key(seed, "graph", attempt))
            graph = graph if sparse == self.degree else nx.complement(graph)
            if self.degree == 1 or nx.is_connected(graph):
                break
        return graph


@dataclass(frozen=True, kw_only=True)
class Edges(Graph):
    """The links that you list in `edges`, as pairs of client ids.

    Args:
        edges: Links, which go both ways, as in `[["north", "south"], ["south", "east"]]`.
    """

    name = "edges"
    edges: list[Annotated[list[str | int], Field(min_length=2, max_length=2)]]

    def join(self, nx: Any, ids: Sequence[str], seed: int) -> Any:
        graph = nx.empty_graph(len(ids))
        positions = {name: position for position, name in enumerate(ids)}
        for number, pair in enumerate(self.edges, 1):
            one, other = map(str, pair)
            for name in (one, other):
                if name not in positions:
                    complaint = f"names {name}, which is not a client taking part.{nearest(name, ids[:1000])}"
                    raise OptionError(f"graph.edges[{number}]", complaint)
            if one == other:
                raise OptionError(f"graph.edges[{number}]", f"links {one} to itself.")
            graph.add_edge(positions[one], positions[other])
        return graph


GRAPHS: dict[str, type[Graph]] = {kind.name: kind for kind in (Complete, Ring, RandomGraph, Edges)}
