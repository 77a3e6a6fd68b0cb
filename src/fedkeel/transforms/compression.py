"""Sending fewer bytes: half precision, and top-k sparsification with error feedback."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedkeel.core.messages import FitRequest
from fedkeel.core.moves import Moves
from fedkeel.core.state import State
from fedkeel.core.transform import Codec, Uploads

_INDEX_BYTES = 4


class Float16(Codec):
    def at_client(self, uploads: Uploads, request: FitRequest) -> Uploads:
        dense = {name: moves.dense() for name, moves in uploads.items()}
        return {name: Moves.of(rows.half().to(rows.dtype)) for name, rows in dense.items()}

    def wire_bytes(self, width: int, item_bytes: int) -> int:
        return width * 2

    def pack(self, row: Tensor) -> dict[str, Tensor]:
        return {"values": row.half()}


@dataclass(frozen=True)
class TopK(Codec):
    """Sends the `share` of the numbers that are largest. Positions go as a list or a bitmap, whichever is shorter."""

    share: float
    error_feedback = True

    def _count(self, width: int) -> int:
        return max(1, round(self.share * width))

    def _largest(self, rows: Tensor) -> Tensor:
        # NaN sorts as the largest value, so an update that is not finite is still seen to be one.
        return rows.abs().topk(self._count(rows.shape[-1]), sorted=False).indices

    def at_client(self, uploads: Uploads, request: FitRequest) -> Uploads:
        sparse = {}
        for name, moves in uploads.items():
            rows = moves.dense()
            largest = self._largest(rows)
            sparse[name] = Moves.of(torch.zeros_like(rows).scatter_(1, largest, rows.gather(1, largest)))
        return sparse

    def received_bound(self, bound: float, width: int) -> float:
        """An update also carries what earlier ones left out, which shrinks by at least a fixed factor each time."""
        return bound / (1 - math.sqrt(1 - self._count(width) / width))

    def wire_bytes(self, width: int, item_bytes: int) -> int:
        count = self._count(width)
        return count * item_bytes + min(count * _INDEX_BYTES, math.ceil(width / 8))

    def pack(self, row: Tensor) -> dict[str, Tensor]:
        places = self._largest(row).sort().values
        if len(places) * _INDEX_BYTES * 8 <= len(row):
            return {"values": row[places], "places": places.int()}
        marks = np.zeros(len(row), np.bool_)
        marks[places.cpu().numpy()] = True
        return {"values": row[places], "marks": torch.from_numpy(np.packbits(marks))}

    def unpack(self, parts: State, width: int) -> Tensor:
        values = parts["values"]
        if "marks" in parts:
            places = torch.from_numpy(np.flatnonzero(np.unpackbits(parts.marks.numpy()))).to(values.device)
        else:
            places = parts.places.long()
        if len(places) != len(values) or places[0] < 0 or places[-1] >= width or (places.diff() <= 0).any():
            raise ValueError("the positions of its largest numbers are impossible")
        return values.new_zeros(width).index_put_((places,), values)
