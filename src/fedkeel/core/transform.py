"""Transforms of the clients' uploads, each with a client half and a server half."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from fedkeel.core.moves import Moves
from fedkeel.core.state import State

if TYPE_CHECKING:
    from fedkeel.core.messages import FitRequest

Uploads = dict[str, Moves]
"""A block's updates and increments by name, with a row for each client."""


class Transform:
    """Both halves do nothing by default. Neither may change its argument in place.

    Attributes:
        error_feedback: What it leaves out of an update is added to the client's next one.
        adds_noise: What it leaves out then holds noise, so a client must never take that back.
    """

    error_feedback: bool = False
    adds_noise: bool = False

    def at_client(self, uploads: Uploads, request: "FitRequest") -> Uploads:
        """The uploads as the server will decode them."""
        return uploads

    def at_server(self, uploads: Uploads, increments: Collection[str]) -> Uploads:
        """Applied to the finite replies before they are aggregated. `increments` names those that are no updates."""
        return uploads

    def parameters(self) -> dict[str, float]:
        """What the server has settled, and must tell a site that makes its own client half."""
        return {}


class Codec(Transform):
    """A transform that also decides the form of an upload on the wire. This base class sends it as it is."""

    def wire_bytes(self, width: int, item_bytes: int) -> int:
        return width * item_bytes

    def pack(self, row: Tensor) -> dict[str, Tensor]:
        """The tensors that carry a row from `at_client` without loss. Their form depends only on the row's."""
        return {"values": row}

    def unpack(self, parts: State, width: int) -> Tensor:
        """The row again. It raises `ValueError` for parts that `pack` cannot have given."""
        return parts["values"]


@dataclass(frozen=True)
class Pipeline:
    """Transforms in the order in which a client applies them. The server applies its halves in reverse."""

    transforms: tuple[Transform, ...] = ()

    def after(self, *earlier: Transform) -> "Pipeline":
        return Pipeline((*earlier, *self.transforms))

    @property
    def codec(self) -> Codec:
        last = self.transforms[-1] if self.transforms else None
        return last if isinstance(last, Codec) else Codec()

    @property
    def adds_noise(self) -> bool:
        return any(transform.adds_noise for transform in self.transforms)

    def parameters(self) -> dict[str, float]:
        return {name: value for transform in self.transforms for name, value in transform.parameters().items()}

    def at_client(
        self, uploads: Uploads, increments: Collection[str], residuals: Mapping[str, Tensor], request: "FitRequest"
    ) -> tuple[Uploads, dict[str, Tensor]]:
        """What is sent, and the new residuals: what was meant but not sent.

        Whatever an increment loses is sent later, or the server's sum would be wrong for ever. Clipping an update is
        meant to lose something, so an update has error feedback only from the first transform that asks for it.
        """
        meant: dict[str, Tensor] = {}
        for transform in self.transforms:
            for name, moves in uploads.items():
                if name not in meant and (name in increments or transform.error_feedback):
                    meant[name] = moves.dense() + residuals[name] if name in residuals else moves.dense()
                    uploads = uploads | {name: Moves.of(meant[name])}
            uploads = transform.at_client(uploads, request)
        return uploads, {name: meant[name] - sent.dense() for name, sent in uploads.items() if name in meant}

    def at_server(self, uploads: Uploads, increments: Collection[str]) -> Uploads:
        for transform in reversed(self.transforms):
            uploads = transform.at_server(uploads, increments)
        return uploads
