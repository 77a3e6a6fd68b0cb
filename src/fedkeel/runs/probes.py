"""The inner products between clients' updates, layer by layer, in a few of a run's rounds."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from fedkeel.aggregation.sketch import Sketch
from fedkeel.core.arrays import Floats
from fedkeel.core.problem import Problem
from fedkeel.errors import RunFolderError
from fedkeel.rounds.ledger import Ledger, Uploads
from fedkeel.runs.folder import write_whole

MOST_CLIENTS = 48
WHOLE = "all"


@dataclass(frozen=True)
class Probe:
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


class Probes:
    """Without a folder they are kept in `taken`."""

    def __init__(self, problem: Problem, folder: Path | None) -> None:
        self._problem, self._folder = problem, folder
        self.taken: list[Probe] = []

    def add(self, round: int, ledger: Ledger, uploads: Uploads) -> None:
        if not (uploads and is_probed(round)):
            return
        replied = np.concatenate([positions for positions, _ in uploads])
        # The same clients every time, as far as they take part.
        chosen = replied[np.argsort(self._problem.keys[ledger.work.clients[replied]])[:MOST_CLIENTS]]
        rows, order = [], []
        for positions, upload in uploads:
            if len(wanted := np.flatnonzero(np.isin(positions, chosen))):
                at = torch.from_numpy(wanted).to(self._problem.device)
                rows.append(upload.folded[at] if isinstance(upload, Sketch) else upload.select(at).dense())
                order += positions[wanted].tolist()
        if len({block.shape[1] for block in rows}) > 1:
            return
        layers, by_position = self._by_layer(torch.cat(rows)), np.argsort(order)
        products = torch.stack([part @ part.T for part in layers.values()]).cpu().double().numpy()
        clients = [self._problem.ids[client] for client in ledger.work.clients[np.sort(order)]]
        self._keep(Probe(round, clients, list(layers), products[:, by_position][:, :, by_position]))

    def _by_layer(self, rows: Tensor) -> dict[str, Tensor]:
        layout = self._problem.layout
        if rows.shape[1] != layout.size:
            return {WHOLE: rows}
        return dict(zip(layout.names, rows.split(layout.sizes, 1), strict=True))

    def _keep(self, probe: Probe) -> None:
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


def read_probes(folder: Path) -> list[Probe]:
    probes = []
    for path in _files(folder):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                clients, layers = json.loads(file.metadata()["names"])
                probes.append(Probe(int(path.stem), clients, layers, file.get_tensor("products")))
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as failure:
            raise RunFolderError(f"{path} is corrupt or unreadable: {failure}.") from None
    return probes
