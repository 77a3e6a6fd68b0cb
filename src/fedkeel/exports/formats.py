"""What a format has to provide. Each is a file beside this one, which imports its libraries only when it is used."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from torch import nn

from fedkeel.core.phrases import install_command
from fedkeel.errors import Error
from fedkeel.exports.pipeline import Pipeline
from fedkeel.exports.run_facts import RunFacts
from fedkeel.prediction.predictor import Predictor


@dataclass(frozen=True)
class Converted:
    """A model that has passed its check, and is yet to be written.

    Attributes:
        checked: Sentences on how it was checked, for the command's output and the card.
        outputs: By name, what each holds, in Markdown.
        by_column: A table's model has an input for each column, and not the encoder's one tensor.
        serving: Python that runs it.
        usage: For a model that is not served, the card's parts in place of those on its inputs, outputs and serving.
    """

    pipeline: Pipeline
    write: Callable[[Path], None]
    checked: str
    outputs: dict[str, str]
    by_column: bool
    serving: list[str]
    usage: list[str] | None = None


class Format(ABC):
    """`name` is also that of its extra. A format that `is_folder` needs its suffix, if it has one."""

    name: ClassVar[str]
    title: ClassVar[str]
    suffix: ClassVar[str]
    is_folder: ClassVar[bool] = False
    libraries: ClassVar[tuple[str, ...]]

    def require_libraries(self) -> None:
        if any(importlib.util.find_spec(library) is None for library in self.libraries):
            raise Error(f"Exporting to {self.title} needs an extra: {install_command(self.name)}")

    def is_taken(self, out: Path) -> bool:
        return out.exists() or out.is_symlink()

    @abstractmethod
    def convert(
        self, run: RunFacts, predictor: Predictor, module: nn.Module, file_name: str, folder: Path
    ) -> Converted:
        """`module` is left as it is. `folder` is temporary, and lasts until the model has been written."""


def describe_outputs(pipeline: Pipeline, gives_labels: bool) -> list[str]:
    predictor = pipeline.predictor
    if not predictor.classifies:
        return ["The answer, in the target's own units"]
    values = pipeline.class_values
    if values is None:
        prediction = "0 or 1" if predictor.binary else "The class's number"
    elif not gives_labels:
        prediction = "The label's position in the list of labels, from 0"
    else:
        prediction = "The label, as a string" if values.dtype == object else "The mask, with the training masks' values"
    if predictor.binary and len(predictor.shapes.outputs) + predictor.shapes.output_size > 2:
        return [prediction, "The probability of each yes"]
    return [prediction, "The probability of each label, along axis 1, in the order of the list of labels"]
