"""The inner products between clients' updates, layer by layer, in a few of a run's rounds."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from fedkeel.aggregation.sketch import Sketch
from fedkeel.core.arrays import Floats
from fedkeel.core.atomic_files import write_whole
from fedkeel.core.layout import Layout
from fedkeel.core.moves import Moves
from fedkeel.core.workers import Map
from fedkeel.errors import RunFolderError
from fedkeel.server.aggregators import KEPT_UPDATES_BYTES
from fedkeel.server.log import FirstUploads, RoundLog

MOST_CLIENTS = 48
WHOLE = "all"
_COLUMNS = 1 << 15


@dataclass(frozen=True)
class UpdateProducts:
    """`products[l, i, j]` is the inner product of the updates of `clients[i]` and `clients[j]` in `layers[l]`."""

    round: int
    clients: list[str]
    layers: list[str]
    products: Floats

    @property
    def cosines(self) -> Floats:
        """Over all layers. NaN for a client that did not move."""
        whole = self.products.sum(0)
        norms = np.sqrt(whole.diagonal())
        with np.errstate(all="ignore"):
            return np.asarray(np.clip(whole / norms / norms[:, None], -1, 1))


def is_probed(round: int) -> bool:
    """Powers of two: most are early, because a dead model hides what killed it."""
    return round & (round - 1) == 0


def _products(readers: list[Callable[[int, int], Tensor]], sizes: list[int], map_: Map) -> Floats:
    """A few columns at a time, because forming all the rows as one matrix could take longer than the round did."""

    def part(cut: tuple[int, int, int]) -> Tensor:
        block = torch.cat([read(*cut[1:]) for read in readers])
        return (block @ block.T).cpu().double()

    edges = enumerate(pairwise(accumulate(sizes, initial=0)))
    cuts = [(layer, at, min(at + _COLUMNS, end)) for layer, (first, end) in edges for at in range(first, end, _COLUMNS)]
    # For a small model, handing the parts to workers takes longer than computing them.
    parts = torch.stack(list((map_ if sum(sizes) > _COLUMNS else map)(part, cuts)))
    layers = torch.tensor([layer for layer, *_ in cuts])
    return parts.new_zeros(len(sizes), *parts.shape[1:]).index_add_(0, layers, parts).numpy()


class ProductRecorder:
    """Without a folder they are kept in `taken`."""

    def __init__(self, layout: Layout, folder: Path | None) -> None:
        self._layout = layout
        self._folder = folder
        self.taken: list[UpdateProducts] = []

    def add(self, log: RoundLog, uploads: FirstUploads, device: torch.device, map_: Map = map) -> None:
        if not (uploads and is_probed(log.round)):
            return
        replied = np.concatenate([positions for positions, _ in uploads])
        # Forming the updates that a kernel left in factors takes time in proportion to their whole size.
        first = uploads[0][1]
        fitting = MOST_CLIENTS if isinstance(first, Sketch) else KEPT_UPDATES_BYTES // (4 * first.width)
        # The same clients every time, as far as they take part.
        by_key = np.argsort(log.clients.keys[log.work.clients[replied]])
        chosen = replied[by_key[: min(MOST_CLIENTS, max(2, fitting))]]
        readers = []
        order = []
        widths = set()
        for positions, upload in uploads:
            if len(wanted := np.flatnonzero(np.isin(positions, chosen))):
                moves = Moves.of(upload.folded) if isinstance(upload, Sketch) else upload
                readers.append(moves.reader(torch.from_numpy(wanted).to(device)))
                order += positions[wanted].tolist()
                widths.add(moves.width)
        if len(widths) > 1:
            return
        layout = self._layout
        by_position = np.argsort(order)
        layers = dict(zip(layout.names, layout.sizes, strict=True)) if widths == {layout.size} else {WHOLE: max(widths)}
        products = _products(readers, list(layers.values()), map_)[:, by_position][:, :, by_position]
        clients = log.clients.names(log.work.clients[np.sort(order)])
        self._keep(UpdateProducts(log.round, clients, list(layers), products))

    def _keep(self, probe: UpdateProducts) -> None:
        if self._folder is None:
            self.taken.append(probe)
            return
        names = {"names": json.dumps([probe.clients, probe.layers])}
        content = safetensors.numpy.save({"products": np.ascontiguousarray(probe.products)}, names)
        write_whole(self._folder / f"{probe.round:010}.safetensors", content)

    def cut(self, round: int) -> None:
        """Forget the rounds after this one, which are about to be run again."""
        for path in _files(self._folder) if self._folder else []:
            if int(path.stem) > round:
                path.unlink()


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{'[0-9]' * 10}.safetensors"))


def read(folder: Path) -> list[UpdateProducts]:
    probes = []
    for path in _files(folder):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                clients, layers = json.loads(file.metadata()["names"])
                probes.append(UpdateProducts(int(path.stem), clients, layers, file.get_tensor("products")))
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as failure:
            raise RunFolderError(f"{path} is corrupt or unreadable: {failure}.") from None
    return probes
