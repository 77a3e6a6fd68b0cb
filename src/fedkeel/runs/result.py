"""What a run gives back, whether it has just ended or is read from its folder."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from torch import nn

from fedkeel.config.choices import APP, GIVEN
from fedkeel.config.parse import parse_model
from fedkeel.core.model import Weights
from fedkeel.core.options import nearest
from fedkeel.core.phrases import some
from fedkeel.core.usercode import UserCode
from fedkeel.data.preprocessing import Remarks
from fedkeel.errors import Error, ExperimentError, RunFolderError, RunWarning
from fedkeel.models.spec import BuiltIn
from fedkeel.prediction import writing
from fedkeel.prediction.evaluation import evaluate
from fedkeel.prediction.predictor import Masks, Predictor
from fedkeel.prediction.sample_outputs import warn_if_different
from fedkeel.problems.weights import with_weights
from fedkeel.storage.reader import RunReader
from fedkeel.storage.schema import check_outline, saved_shapes

if TYPE_CHECKING:
    from fedkeel.exports.exporting import Exported


class ModelsOnDemand(Mapping[str, Any]):
    """There may be thousands of clients, so a model is built only when it is asked for."""

    def __init__(self, ids: list[str], build: Callable[[str], Any]) -> None:
        self._ids = dict.fromkeys(ids)
        self._build = build

    def __getitem__(self, client: str) -> Any:
        if str(client) not in self._ids:
            raise KeyError(client)
        return self._build(str(client))

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)


@dataclass(frozen=True)
class Contents:
    """The parts of a result that are fetched when first used.

    Attributes:
        owners: The clients that have a model of their own.
        weights: Of one client's model, or of the global one for None.
        experiment: Its tables, as in `experiment.toml`.
    """

    owners: list[str]
    has_global: bool
    weights: Callable[[str | None], Weights]
    assemble: Callable[[Weights], Any]
    records: Callable[[], pa.Table]
    predictor: Callable[[], Predictor | None]
    adversary: Callable[[], Weights]
    links: Callable[[], pa.Table]
    experiment: Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class Result:
    """A run's outcome.

    Attributes:
        summary: As in `summary.json`.
        history: A dict for each round, as in `metrics.jsonl`.
        folder: The run folder, if there is one.
    """

    summary: dict[str, Any] = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    folder: Path | None
    _contents: Contents = field(repr=False)

    def __repr__(self) -> str:
        return f"Result(status={self.status!r}, rounds={len(self.history)}, final={self.final})"

    @property
    def status(self) -> str:
        return str(self.summary["status"])

    @property
    def final(self) -> dict[str, Any]:
        """The saved model's scores."""
        return dict(self.summary.get("final", {}))

    @property
    def scores(self) -> dict[str, Any]:
        """The saved model's [final scores](scores.md#final-scores) on the test rows, with intervals and by site."""
        return dict(self.summary.get("scores", {}))

    @cached_property
    def weights(self) -> Weights:
        """The tensors of `model.safetensors`. Reading them runs none of the user's code."""
        if self._contents.owners and not self._contents.has_global:
            raise Error("This run has a model for each client and no global one. Use result.models[client].")
        return self._contents.weights(None)

    @cached_property
    def model(self) -> Any:
        """The trained module, on the CPU and in evaluation mode. For affine clients, the tensor x."""
        return self._contents.assemble(self.weights)

    @cached_property
    def adversary(self) -> Weights:
        """The tensors of a game's second player, as in `adversary.safetensors`. Other runs have none."""
        return self._contents.adversary()

    @property
    def models(self) -> Mapping[str, Any]:
        """Each client's own model by its id. It is empty if all use the global model."""
        contents = self._contents
        return ModelsOnDemand(contents.owners, lambda client: contents.assemble(contents.weights(client)))

    @cached_property
    def records(self) -> pa.Table:
        """A row for each client in each round, as a PyArrow table."""
        return self._contents.records()

    @cached_property
    def links(self) -> pa.Table:
        """For a peer-to-peer run, what each client made of each neighbour's model in each round."""
        return self._contents.links()

    def predict(self, input: Any, client: str | int | None = None, out: str | PathLike[str] | None = None) -> Any:
        """A PyArrow table with a row for each input row. For segmentation, a dict from each image's name to its mask.

        Args:
            input: A file, folder or pattern like those that were trained on. In memory: a data frame or
                dict of columns for a table, a list of texts, a list of image paths, or an array of rows.
            client: Whose model to use, if each client has its own.
            out: A file, or for masks a folder, to write to as `fedkeel predict` does. The dict then holds paths.
        """
        remarks = Remarks()
        found = predictions(self, input, client, remarks)
        place = None if out is None else Path(out).expanduser()
        answer: Any = found
        if not isinstance(found, pa.Table):
            answer = dict(found) if place is None else writing.write_masks(found, place, remarks)
        elif place is not None:
            writing.write_table(found, place, remarks)
        for notice in remarks.warnings:
            warnings.warn(notice, RunWarning, stacklevel=2)
        return answer

    def evaluate(self, input: Any, client: str | int | None = None) -> dict[str, Any]:
        """The model's scores on labelled rows, in the form of `scores`.

        Args:
            input: What `predict` takes, with its targets. In memory: a table with the target's column, a pair
                `(x, y)`, or a Dataset.
            client: Whose model to use, if each client has its own. By default each site's rows get that site's.
        """
        remarks = Remarks()
        scores = evaluation(self, input, client, remarks)
        for notice in remarks.warnings:
            warnings.warn(notice, RunWarning, stacklevel=2)
        return scores

    def export(
        self, out: str | PathLike[str], format: str = "onnx", client: str | int | None = None, overwrite: bool = False
    ) -> Path:
        """Write the model with its preprocessing, and a model card, as `fedkeel export` does. Returns the card's path.

        Args:
            out: Such as `model.onnx`. The card is beside it, with `.md` added.
            format: `onnx`, which is checked against `predict`; `coreml`, which is converted and never run; or
                `device`, a folder for [training on a device](on-device.md).
            client: Whose model, if each client has its own.
            overwrite: Replace the model and the card if they exist.
        """
        done = exported(self, Path(out), format, client, overwrite)
        for notice in done.warnings:
            warnings.warn(notice, RunWarning, stacklevel=2)
        return done.card


def _predictor(result: Result) -> Predictor:
    if (predictor := result._contents.predictor()) is None:
        raise Error("This run's clients are operators. Its result is the point x, and there is nothing to predict.")
    return predictor


def _model_of(result: Result, client: str | int | None) -> Any:
    if not (owners := result.models):
        if client is not None:
            raise Error("--client would be ignored: this run has one model, which all its clients share.")
        return result.model
    if client is None or str(client) not in list(owners):
        problem = "Name one with --client."
        if client is not None:
            problem = f"It has none for {client}, which is no client or has not trained.{nearest(client, list(owners))}"
        raise Error(f"This run has a model for each of its clients: {some(owners, 20)}. {problem}")
    return owners[str(client)]


def predictions(result: Result, given: Any, client: str | int | None, remarks: Remarks) -> pa.Table | Masks:
    return _predictor(result).predict(_model_of(result, client), given, remarks)


def evaluation(result: Result, given: Any, client: str | int | None, remarks: Remarks) -> dict[str, Any]:
    predictor = _predictor(result)
    owners = set(result.models)
    model_of = lru_cache(1)(partial(_model_of, result))

    def at(site: str | None) -> Any:
        return model_of(site if client is None and site in owners else client)

    split = None if result.folder is None else RunReader(result.folder).read_split()
    return evaluate(predictor, at, given, result._contents.experiment().get("data", {}), split, remarks)


def exported(result: Result, out: Path, format: str, client: str | int | None, overwrite: bool) -> "Exported":
    from fedkeel.exports.exporting import export
    from fedkeel.exports.run_facts import RunFacts

    run = RunFacts(
        result.summary, result._contents.experiment(), result.folder, None if client is None else str(client)
    )
    return export(run, _predictor(result), _model_of(result, client), format, out.expanduser(), overwrite)


def folder_contents(folder: RunReader, assemble: Callable[[Weights], Any]) -> Contents:
    return Contents(
        folder.clients_with_models(),
        folder.model.exists(),
        folder.read_model,
        assemble,
        folder.read_records,
        folder.read_predictor,
        folder.read_adversary,
        folder.read_links,
        folder.read_experiment,
    )


def load_result(path: Path, module: nn.Module | None) -> Result:
    if not path.is_dir():
        raise RunFolderError(f"There is no run folder {path}.")
    folder = RunReader(path.absolute())
    summary = folder.read_summary()

    def assemble(weights: Weights) -> Any:
        if module is not None:
            return with_weights(module, weights)
        if (table := folder.read_experiment().get("model")) is None:
            if "x" not in weights:
                raise RunFolderError(f"{folder.experiment} names no model for the weights beside it.")
            return weights["x"]
        if not isinstance(table, dict) or not isinstance(table.get("name"), str):
            raise RunFolderError(f"{folder.experiment} does not name its model.")
        if maker := {GIVEN: "fedkeel.fit", APP: "a Flower app"}.get(table["name"]):
            raise Error(
                f"{path} was made by {maker}, so it has the weights but not the module's class. "
                "Pass the module as fedkeel.load(path, model=...), or use result.weights."
            )
        file, _, thing = table["name"].rpartition(":")
        if file in summary.get("code", {}):
            table["name"] = f"{summary['code'][file]}:{thing}"
        try:
            spec = parse_model(table, folder.path)
        except ExperimentError as failure:
            raise RunFolderError(f"{folder.experiment}: {failure}") from None
        shapes = saved_shapes(summary, folder.path)
        build = partial(spec.seeded, shapes, UserCode(), 0)
        if isinstance(spec, BuiltIn):
            check_outline(build, weights, folder.path)
        rebuilt = with_weights(build(), weights)
        warn_if_different(rebuilt, shapes, summary.get("sample_outputs"), path)
        return rebuilt

    return Result(summary, folder.read_history(), path, folder_contents(folder, assemble))
