"""What a run may send and record besides the clients' updates."""

import re
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, kw_only=True)
class AllowList:
    """Whatever is not listed is withheld, so a new kind of output is withheld until somebody lists it.

    Attributes:
        table: The table of the experiment that imposes this list, for messages.
        scores: A regular expression for the names of the scores that may be recorded.
        own_scores: So may those of the user's own metrics and test sets.
        scalars: Clients may upload scalars, and weights of their own.
        buffers: Clients may upload their buffers.
        client_statistics: Clients may report their loss, steps and norms. The server may record those, and what
            became of each reply, and may act on them.
        data_statistics: Set-up may go by the clients' training rows, and the folder may describe or quote them.
        row_counts: The server may go by how many rows each client has, and by which clients replied.
        cohort: The algorithm may learn who was sampled.
        client_models: A client's own model, and its scores, may leave its site.
        final_scores: The run may end with scores by site, histograms, and a threshold from its validation rows.
        single_clients: Scores and models that are known to be one client's may be sent and recorded.
    """

    table: str = ""
    scores: str = ""
    own_scores: bool = False
    scalars: bool = False
    buffers: bool = False
    client_statistics: bool = False
    data_statistics: bool = False
    row_counts: bool = False
    cohort: bool = False
    client_models: bool = False
    final_scores: bool = False
    single_clients: bool = False

    def __and__(self, other: "AllowList") -> "AllowList":
        both = {name: getattr(self, name) and getattr(other, name) for name in _FLAGS}
        return AllowList(table=self.table or other.table, scores=f"(?=(?:{self.scores})$)(?:{other.scores})", **both)

    def recorded(self, scores: dict[str, Any], own: str = "") -> dict[str, Any]:
        """`own` is a regular expression for the names of the user's own scores."""
        listed = f"(?:{self.scores})|{own}" if self.own_scores else self.scores
        return {name: value for name, value in scores.items() if re.fullmatch(listed, name)}


_FLAGS = [field.name for field in fields(AllowList) if field.type is bool]

EVERYTHING = AllowList(table="", scores=".*", **dict.fromkeys(_FLAGS, True))
