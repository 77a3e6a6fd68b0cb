"""Transforms of the clients' uploads, each with a client half and a server half."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from fedkeel.core.moves import Moves
from fedkeel.core.options import incompatible
from fedkeel.core.state import State

if TYPE_CHECKING:
    from fedkeel.core.messages import FitRequest

Uploads = dict[str, Moves]
"""A block's updates and increments by name, with a row for each client."""

FIRST, MIDDLE, LAST = range(3)


class Transform:
    """Both halves do nothing by default. Neither may change its argument in place.

    Attributes:
        position: Its place in a pipeline. A transform whose guarantee the others could undo must be `FIRST`, so that
            its server half runs last.
        error_feedback: What it leaves out of an update is added to the client's next one.
    """

    position: int = MIDDLE
    error_feedback: bool = False

    @property
    def noise_multiplier(self) -> float | None:
        """That of the noise which its client half adds, if any. The server tells it to each site."""
        return None

    def at_client(self, uploads: Uploads, request: "FitRequest") -> Uploads:
        """The uploads as the server will decode them. For `upload_schema` it also runs at the server, on stand-ins."""
        return uploads

    def at_server(self, uploads: Uploads, increments: Collection[str]) -> Uploads:
        """Applied to the finite replies before they are aggregated. `increments` names those that are no updates."""
        return uploads


class Codec(Transform):
    """A transform that also decides the form of an upload on the wire. This base class sends it as it is."""

    position = LAST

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

    def including(self, *more: Transform) -> "Pipeline":
        """Each goes in at its `position`, before those that are there already."""
        transforms = sorted((*more, *self.transforms), key=lambda transform: transform.position)
        codecs = [type(transform).__name__ for transform in transforms if isinstance(transform, Codec)]
        if len(codecs) > 1:
            raise incompatible(codecs[0], codecs[1], "each decides the form of an upload on the wire")
        return Pipeline(tuple(transforms))

    @property
    def codec(self) -> Codec:
        last = self.transforms[-1] if self.transforms else None
        return last if isinstance(last, Codec) else Codec()

    @property
    def noise_multiplier(self) -> float | None:
        return next(filter(None, (transform.noise_multiplier for transform in self.transforms)), None)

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
