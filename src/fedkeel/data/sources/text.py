"""Text by speaker, for predicting the next character."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from fedkeel.core.options import File
from fedkeel.core.phrases import quoted
from fedkeel.data.characters import PADDING, Points, TextEncoding, code_points, speeches, with_alphabet
from fedkeel.data.contents import read_json, read_text, with_unix_line_ends
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Pool
from fedkeel.data.files import find_files, site_names
from fedkeel.data.source import Loaded, Reading, RowSource
from fedkeel.errors import DataError


@dataclass(frozen=True, kw_only=True)
class Text(RowSource):
    """Your own text by speaker, as JSON or a .txt file each. The task is to predict the next character.

    Args:
        path: JSON that maps each speaker to a text or a list of texts, or a folder with a `.txt` file for each.
        length: The characters in a row.
    """

    name = "text"
    default_model = {"name": "lstm"}  # noqa: RUF012

    path: File
    length: Annotated[int, Field(ge=1, le=100_000)] = 80

    def load(self, reading: Reading) -> Loaded:
        windows = {speaker: self._windows(speaker, texts) for speaker, texts in self._speakers().items()}
        x, y = (np.concatenate(side) for side in zip(*windows.values(), strict=True))
        owner = np.repeat(np.arange(len(windows)), [len(rows) for rows, _ in windows.values()])
        loaded = self.deal(
            Pool(TensorExamples(torch.from_numpy(x), torch.from_numpy(y)), owner, list(windows)), reading
        )
        encoding = TextEncoding(alphabet="", length=self.length, continues=True)
        return replace(loaded, federation=with_alphabet(loaded.federation, encoding, (x, y), None))

    def _speakers(self) -> dict[str, list[str]]:
        files, found = find_files(self.path, (".json", ".txt")), dict[str, list[str]]()
        for file, name in zip(files, site_names(files), strict=True):
            held = speeches(read_json(file), file) if file.suffix.lower() == ".json" else {name: [read_text(file)[0]]}
            for speaker, texts in held.items():
                found.setdefault(speaker, []).extend(texts)
        return found

    def _windows(self, speaker: str, texts: list[str]) -> tuple[Points, Points]:
        """Every character but the first is a target exactly once, so that none is both trained and tested on."""
        points = code_points(with_unix_line_ends("\n".join(texts)))
        if len(points) < 2:
            raise DataError(
                f"{self.path}: {quoted(speaker)} has no text to learn from. Add some, or remove the speaker."
            )
        lacking = math.ceil((len(points) - 1) / self.length) * self.length - (len(points) - 1)
        x, y = (np.pad(side, (0, lacking), constant_values=PADDING) for side in (points[:-1], points[1:]))
        return x.reshape(-1, self.length), y.reshape(-1, self.length)
