"""The form of a run folder's JSON, checked before anything is built from it. Keys of a later fedkeel may stay."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from torch import Tensor, nn

from fedkeel.data.characters import TextEncoding
from fedkeel.data.images.encoding import ImageEncoding
from fedkeel.data.leaf import LeafEncoding
from fedkeel.data.preprocessing import Preprocessing
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.errors import RunFolderError, blame
from fedkeel.metrics.final.scoring import Choices
from fedkeel.models.spec import Shapes
from fedkeel.prediction.predictor import Predictor
from fedkeel.prediction.training_inputs import TrainingInputs
from fedkeel.tasks.outputs import Kind, Outputs, Scale

FORMAT = 1

_MOST_NUMBERS_IN_A_ROW = 1 << 28

_Shape = Annotated[list[Annotated[int, Field(ge=1)]], Field(max_length=32)]
_Number = Annotated[float, Field(allow_inf_nan=False)]
_KINDS = Annotated[TableEncoding | ImageEncoding | TextEncoding | LeafEncoding, Field(discriminator="kind")]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Shapes(_Strict):
    inputs: _Shape
    outputs: _Shape
    symbols: Annotated[int, Field(ge=0, lt=1 << 63)]


class _Prediction(_Strict):
    classifies: bool
    binary: bool
    pixels: bool
    preprocessed: bool
    scale: Scale = "logits"
    classes_last: bool = False
    unused: list[Annotated[int, Field(ge=0)]] = []
    structured: bool = False
    unscaled_bytes: bool = False
    seen: TrainingInputs = TrainingInputs()
    choices: Choices = Choices()


class _SiteScores(_Strict):
    rows: int
    subjects: int


class _CalibrationBin(_Strict):
    rows: int
    predicted: _Number
    observed: _Number


class _Scores(_Strict):
    rows: int
    subjects: int
    positive: str = ""
    threshold: _Number = 0.5
    confusion: dict[str, dict[str, int]] = {}
    calibration: list[_CalibrationBin] = []
    by_label: dict[str, dict[str, Any]] = {}
    by_site: dict[str, _SiteScores] = {}


class _Fault(_Strict):
    cause: str
    evidence: str


class _Summary(_Strict):
    status: str
    loss: str = ""
    faults: list[_Fault] = []
    final: dict[str, Any] = {}
    scores: _Scores = _Scores(rows=0, subjects=0)
    code: dict[str, str] = {}
    shapes: _Shapes | None = None
    prediction: _Prediction | None = None
    sample_outputs: list[_Number] | None = None


class _Line(_Strict):
    """What a resumed run reads of its earlier rounds."""

    round: int
    seconds: _Number
    bytes_up: _Number
    bytes_down: _Number
    train_loss: _Number | None = None
    test_loss: _Number | None = None


def strict(value: Any) -> Any:
    """The value with None for every NaN or infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _checked(validate: Callable[[Any], Any], content: Any) -> Any:
    """The library's own message runs to many lines."""
    try:
        return validate(content)
    except ValidationError as failure:
        first = failure.errors(include_input=False)[0]
        raise ValueError(f"at {'.'.join(map(str, first['loc'])) or 'its start'}: {first['msg']}") from None


def check_summary(summary: Any) -> None:
    _checked(_Summary.model_validate, summary)


def check_history(history: list[Any], resumed: bool) -> None:
    for number, line in enumerate(history, 1):
        if not isinstance(line, dict):
            raise ValueError(f"line {number} is no JSON object")
        if resumed and _checked(_Line.model_validate, line).round != number:
            raise ValueError(f"line {number} is of round {line['round']}")


def parse_preprocessing(content: bytes) -> Preprocessing:
    found: Preprocessing = _checked(TypeAdapter(_KINDS).validate_json, content)
    return found


def saved_shapes(summary: Mapping[str, Any], folder: Path) -> Shapes:
    saved = summary.get("shapes")
    if saved is None or max(math.prod(saved["inputs"]), math.prod(saved["outputs"])) > _MOST_NUMBERS_IN_A_ROW:
        raise RunFolderError(f"{folder / 'summary.json'} does not give the shapes of a model's rows.")
    return Shapes(tuple(saved["inputs"]), tuple(saved["outputs"]), saved["symbols"])


def saved_predictor(summary: Mapping[str, Any], folder: Path, read: Callable[[], Preprocessing]) -> Predictor | None:
    if (facts := summary.get("prediction")) is None:
        if summary.get("shapes") is not None:
            raise RunFolderError(f"{folder / 'summary.json'} does not say how its model predicts.")
        return None
    fitted = read() if facts["preprocessed"] else None
    kind: Kind = ("binary" if facts["binary"] else "classes") if facts["classifies"] else "other"
    details = _Prediction.model_validate(facts)
    outputs = Outputs(kind, details.scale, details.classes_last, tuple(details.unused))
    shapes = saved_shapes(summary, folder)
    kept = details.structured, details.seen, details.choices, details.unscaled_bytes
    predictor = Predictor(shapes, outputs, facts["pixels"], fitted, "scale" in facts, *kept)
    if not _choices_fit(predictor):
        raise RunFolderError(f"In {folder / 'summary.json'}, the positive class or thresholds are not of this model.")
    if fitted is not None and not _agree(predictor, fitted):
        raise RunFolderError(f"In {folder}, preprocessing.json and summary.json are not of one model.")
    return predictor


def _choices_fit(predictor: Predictor) -> bool:
    choices, outputs = predictor.choices, predictor.shapes.outputs
    classes, labels = (2, math.prod(outputs)) if predictor.binary else (math.prod(outputs[:1]), 1)
    return not predictor.classifies or ((choices.positive or 0) < classes and len(choices.thresholds) in (0, labels))


def _agree(predictor: Predictor, fitted: Preprocessing) -> bool:
    classes = (max(2, len(fitted.labels)),) if fitted.labels and not predictor.binary else ()
    expected = Shapes(fitted.row_shape, (*classes, *fitted.target_shape) or (1,), fitted.symbols)
    return predictor.shapes == expected and (bool(fitted.labels or fitted.label_columns) or not predictor.classifies)


def check_outline(build: Callable[[], nn.Module], weights: Mapping[str, Tensor], folder: Path) -> None:
    """A built-in model is first made without memory, lest a wrong size in a file ask for gigabytes."""
    with blame(RunFolderError, f"The model of {folder} cannot be rebuilt"), torch.device("meta"):
        outline = build()
    for name, parameter in outline.named_parameters():
        if name not in weights or weights[name].shape != parameter.shape or not weights[name].is_floating_point():
            raise RunFolderError(f"The weights in {folder} do not fit the model that its other files describe: {name}.")
