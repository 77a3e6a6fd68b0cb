"""Predictions from a trained module, in the user's own terms."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from fedkeel.core.file_names import folded
from fedkeel.core.phrases import printable
from fedkeel.core.torch_settings import plain_modes
from fedkeel.data.characters import TextEncoding
from fedkeel.data.images.encoding import ImageEncoding
from fedkeel.data.preprocessing import Inputs, Preprocessing, Remarks, as_path
from fedkeel.data.raw import raw_images, raw_inputs
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.errors import DataError, ModelError, blame
from fedkeel.kernels.trial_runs import on_a_copy
from fedkeel.metrics.final.scoring import Choices
from fedkeel.models.spec import Shapes
from fedkeel.prediction import unlike_training
from fedkeel.prediction.training_inputs import TrainingInputs
from fedkeel.problems.given_types import input_types
from fedkeel.problems.output_checks import class_scale
from fedkeel.tasks.outputs import Outputs
from fedkeel.tasks.task import Task

MOST_PROBABILITY_COLUMNS = 100

_NUMBERS_IN_A_CHUNK = 1 << 18

Mask = np.ndarray[Any, Any]
Masks = Iterator[tuple[str, Mask]]
"""Each mask under its image's path from the input folder. They are made as they are asked for."""


@dataclass(frozen=True)
class Predictor:
    """All that predicting needs besides the module.

    Attributes:
        pixels: The training images were bytes that were scaled to 0..1.
        checked: Whether `outputs` was worked out for this model. The first release took them from the targets' type.
        structured: The model's batches are not two plain tensors, so `shapes` says nothing.
        seen: What the run kept of its training inputs.
        choices: Its positive class, thresholds and constant answer.
        unscaled_bytes: The training inputs were one tensor of bytes, which the model got as they were.
    """

    shapes: Shapes
    outputs: Outputs
    pixels: bool = False
    preprocessing: Preprocessing | None = None
    checked: bool = True
    structured: bool = False
    seen: TrainingInputs = field(default_factory=TrainingInputs)
    choices: Choices = field(default_factory=Choices)
    unscaled_bytes: bool = False

    @property
    def classifies(self) -> bool:
        return self.outputs.classifies

    @property
    def binary(self) -> bool:
        return self.outputs.kind == "binary"

    def facts(self) -> dict[str, Any]:
        """What `summary.json` keeps of it."""
        flags = {key: getattr(self, key) for key in ("classifies", "binary", "pixels")}
        flags |= {"structured": True} if self.structured else {}
        flags |= {"unscaled_bytes": True} if self.unscaled_bytes else {}
        flags |= {"seen": seen} if (seen := self.seen.model_dump(exclude_defaults=True)) else {}
        flags |= {"choices": made} if (made := self.choices.model_dump(exclude_defaults=True)) else {}
        outputs = {"scale": self.outputs.scale, "classes_last": self.outputs.classes_last}
        return flags | {"preprocessed": self.preprocessing is not None} | outputs | {"unused": [*self.outputs.unused]}

    def require_plain(self, command: str) -> None:
        if self.structured:
            raise ModelError(
                f"{command} reads files and arrays as one tensor, and this model takes batches that your own code "
                "makes. Call result.model on such a batch."
            )

    def predict(self, module: nn.Module, given: Any, remarks: Remarks) -> pa.Table | Masks:
        self.require_plain("predict")
        fitted = self.preprocessing
        if isinstance(fitted, ImageEncoding) and fitted.mask_values:
            files = fitted.files(given, remarks)
            _check_distinct(files)
            remarks.warnings += unlike_training.on_images([file for file, _ in files], fitted, named(given))
            return (
                (name.as_posix(), fitted.segment(file, partial(self.answers, module, where=str(file))))
                for file, name in files
            )
        inputs = self.inputs(given, remarks, named(given))
        where = "these rows" if as_path(given) is None else str(given)
        found = self.settled(module, inputs.take(np.arange(1)), where)._predict_rows(module, inputs, where)
        is_converted = fitted is not None and (fitted.target_mean, fitted.target_scale) != (0, 1)
        if is_converted and isinstance(found, pa.Table) and "prediction_1" in found.column_names:
            remarks.warnings.append(
                "The model has several outputs for one target, and each was converted to the target's units. That "
                "suits quantiles, but not a variance. To get them as they are, train with "
                "data.standardize_target = false."
            )
        return found

    def settled(self, module: nn.Module, row: Tensor, where: str) -> "Predictor":
        """With `outputs` worked out from the model's for one row, if the run did not do that."""
        if self.checked or self.outputs.kind != "classes":
            return self
        first = replace(self, outputs=Outputs()).answers(module, row, where)
        if first.numel() == 1:
            # Only the user's own loss knows what a single score means, so it is given as it is.
            return replace(self, outputs=Outputs())
        scale = class_scale(first, 1) if first.dim() > 1 else None
        return replace(self, outputs=Outputs("classes", scale or "logits"))

    def inputs(self, given: Any, remarks: Remarks, where: str) -> Inputs:
        """With a warning for each way in which they are unlike the training rows."""
        fitted = self.preprocessing
        if fitted is None:
            inputs = raw_inputs(given, self.shapes.inputs, self.pixels, remarks, where)
            remarks.warnings += unlike_training.on_arrays(inputs, self.pixels, self.seen, where)
            return inputs
        if isinstance(fitted, TableEncoding):
            rows = fitted.inputs(given, remarks)
            remarks.warnings += unlike_training.on_tables(rows.parts, fitted, self.seen)
            return rows
        if isinstance(fitted, ImageEncoding):
            return self.image_inputs([file for file, _ in fitted.files(given, remarks)], remarks, where)
        return fitted.inputs(given, remarks)

    def image_inputs(self, files: list[Path], remarks: Remarks, where: str) -> Inputs:
        fitted = self.preprocessing
        encoding = fitted if isinstance(fitted, ImageEncoding) else raw_images(where, self.shapes.inputs, remarks)
        remarks.warnings += unlike_training.on_images(files, encoding, where)
        return encoding.inputs_from(files)

    def _predict_rows(self, module: nn.Module, inputs: Inputs, where: str) -> pa.Table | Masks:
        fitted = self.preprocessing
        if self.classifies and len(self.shapes.outputs) > (1 if self.binary else 2):
            return self._raw_masks(module, inputs, where)
        chunks = [self._columns(answers) for answers in self.all_answers(module, inputs, where)]
        columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        if self.classifies and fitted and fitted.labels:
            columns["prediction"] = pa.array(fitted.labels).take(columns["prediction"])
        identity = {f"{name} (input)" if name in columns else name: cells for name, cells in inputs.identity.items()}
        return pa.table(identity | columns)

    def all_answers(self, module: nn.Module, inputs: Inputs, where: str) -> Iterator[Tensor]:
        chunk = max(1, min(4096, _NUMBERS_IN_A_CHUNK // max(self.shapes.input_size, self.shapes.output_size)))
        for begin in range(0, len(inputs), chunk):
            rows = np.arange(begin, min(begin + chunk, len(inputs)))
            answers = self.answers(module, inputs.take(rows), where)
            yield answers if inputs.positions is None else answers[np.arange(len(rows)), :, inputs.positions[rows]]

    def answers(self, module: nn.Module, x: Tensor, where: str) -> Tensor:
        dtype = next(p.dtype for p in module.parameters() if p.dtype in (torch.float32, torch.float64))
        *preferred, last = input_types(module, x, dtype)
        task = Task(gives_rows=True)

        def run(copied: nn.Module) -> Any:
            with torch.no_grad():
                for x_type in preferred:
                    with suppress(Exception):
                        return task.outputs(copied, x.to(x_type, copy=True))
                return task.outputs(copied, x.to(last, copy=True))

        with blame(ModelError, f"The model failed on {where}"), plain_modes():
            outputs = on_a_copy(module, run, x.device)
        if not isinstance(outputs, Tensor):
            raise ModelError(f"The model returns a {type(outputs).__name__}, not a tensor. Call result.model yourself.")
        # A logit of minus infinity rules its class out.
        masked = outputs.isneginf() if self.outputs.kind == "classes" else False
        if not (outputs.isfinite() | masked).all() or outputs.isneginf().reshape(len(x), -1).all(1).any():
            raise DataError(f"The model's outputs for {where} are not finite. Look for a huge value among the inputs.")
        return self.answers_from(outputs.double())

    def answers_from(self, outputs: Tensor) -> Tensor:
        """Probabilities as `[rows, classes, ...]`, or else the outputs in the user's units."""
        fitted = self.preprocessing
        if not self.classifies:
            return outputs * fitted.target_scale + fitted.target_mean if fitted else outputs
        if self.binary:
            return self.outputs.logits(outputs.squeeze(1) if outputs.dim() > 1 else outputs).softmax(1)
        # A sequence model may put its classes last.
        classes_last = self.outputs.classes_last or (outputs.dim() > 2 and outputs.shape[2:] != self.shapes.outputs[1:])
        logits = self.outputs.logits(outputs.movedim(-1, 1) if classes_last else outputs)
        # A model of the user's own may have outputs to spare, which are no label's.
        return (logits[:, : len(fitted.labels)] if fitted and fitted.labels else logits).softmax(1)

    def decided(self, probabilities: Tensor) -> Tensor:
        """The classes for `[rows, classes, ...]`: by the run's thresholds if it has any, or else the likeliest."""
        if not (thresholds := self.choices.thresholds):
            return probabilities.argmax(1)
        positive = 1 if self.choices.positive is None else self.choices.positive
        negative = next(i for i in range(probabilities.shape[1]) if i not in (positive, *self.outputs.unused))
        return torch.where(probabilities[:, positive] >= probabilities.new_tensor(thresholds), positive, negative)

    def _columns(self, answers: Tensor) -> dict[str, Any]:
        if not self.classifies:
            return _numbered("prediction", answers.reshape(len(answers), -1))
        best, classes = answers.amax(1), self.decided(answers)
        fitted = self.preprocessing
        names = fitted.label_columns if fitted and self.binary else []
        if self.outputs.scale == "scores":
            return _numbered("prediction", classes.reshape(len(classes), -1), names)
        if answers.dim() > 2:
            probabilities = answers[:, 1] if self.binary else best
            return _numbered("prediction", classes, names) | _numbered("probability", probabilities, names)
        labels = fitted.labels if fitted and fitted.labels else range(answers.shape[1])
        if len(labels) > answers.shape[1]:
            raise ModelError(f"The model gives {answers.shape[1]} scores a row, too few for {len(labels)} labels.")
        if len(labels) > MOST_PROBABILITY_COLUMNS or (isinstance(fitted, TextEncoding) and fitted.continues):
            return {"prediction": classes.numpy(), "probability": best.numpy()}
        columns = enumerate(zip(labels, answers.T.numpy(), strict=False))
        by_label = {f"probability_{label}": column for i, (label, column) in columns if i not in self.outputs.unused}
        return {"prediction": classes.numpy()} | by_label

    def _raw_masks(self, module: nn.Module, inputs: Inputs, where: str) -> Masks:
        (names,) = inputs.identity.values()
        _check_distinct([(Path(str(name)), Path(Path(str(name)).name)) for name in names])
        masks = (mask for answers in self.all_answers(module, inputs, where) for mask in answers.argmax(1).numpy())
        dtype = np.uint8 if self.binary or self.shapes.outputs[0] <= 256 else np.uint16
        return ((Path(str(name)).name, mask.astype(dtype)) for name, mask in zip(names, masks, strict=True))


def named(given: Any) -> str:
    return "The input" if as_path(given) is None else str(given)


def _numbered(name: str, values: Tensor, labels: Sequence[str] = ()) -> dict[str, Any]:
    columns = values.T.numpy()
    if labels:
        return {f"{name}_{label}": column for label, column in zip(labels, columns, strict=True)}
    return {name: columns[0]} if len(columns) == 1 else {f"{name}_{i}": column for i, column in enumerate(columns)}


def _check_distinct(files: list[tuple[Path, Path]]) -> None:
    seen: dict[str, Path] = {}
    for file, name in files:
        if (other := seen.setdefault(folded(name.with_suffix("").as_posix()), file)) != file:
            raise DataError(f"The masks of {printable(other)} and {printable(file)} would have one name.")
