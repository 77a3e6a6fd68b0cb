"""The means and scales of a table's columns from noisy summaries, which each client pays for out of its budget.

A column without stated bounds first gets some from a histogram of its values' powers of two. Its mean and scale then
come from the moments of its values within the bounds. One unit adds at most length 1 to what is told of a column.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from fedkeel.config.experiment import Experiment
from fedkeel.core import streams
from fedkeel.core.arrays import Floats
from fedkeel.core.options import IgnoredOption, OptionError
from fedkeel.core.phrases import quoted, some
from fedkeel.data.agreement import Strict, Warn
from fedkeel.data.federation import Federation
from fedkeel.data.source import Loaded, RowSource
from fedkeel.data.sources.table import Heart
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.data.tables.format import ColumnKeys
from fedkeel.data.words import fold_name
from fedkeel.errors import SiteError
from fedkeel.factory.warm_start import preprocessing_to_keep, simulation_reading
from fedkeel.plugins.privacy.composition import least_noise
from fedkeel.plugins.privacy.mechanisms import HiddenRandomness
from fedkeel.plugins.privacy.rows.units import Units
from fedkeel.storage.reader import RunReader

if TYPE_CHECKING:
    from fedkeel.plugins.privacy.settings import Privacy

_POWERS = 2.0 ** np.arange(-20, 41)
_EDGES = np.concatenate([-_POWERS[::-1], _POWERS])
"""Between the two in the middle lies zero. A value beyond the ends counts in the last bin."""
_MOMENTS = 3
_DEVIATIONS_OF_A_FULL_BIN = 4
_LEAST_SCALE = 1 / 64
"""In halves of the bounds."""
_TARGET = -1


class SummaryQuestion(Strict):
    """About `columns` of the inputs, as the agreement encodes them, or the target as -1.

    Attributes:
        bounds: With these it asks for each column's moments, and without them for its histogram.
        is_only: It is the run's only question, and not one of two.
    """

    columns: Annotated[list[Annotated[int, Field(ge=_TARGET)]], Field(min_length=1)]
    bounds: list[Annotated[list[float], Field(min_length=2, max_length=2)]] | None = None
    is_only: bool = False

    @property
    def width(self) -> int:
        return len(_EDGES) - 1 if self.bounds is None else _MOMENTS

    def noise(self, of_all: float) -> float:
        """Over the sensitivity. Two such releases together are exactly one with the noise `of_all`."""
        return of_all if self.is_only else of_all * math.sqrt(2)


class CanAfford(Strict):
    """The answer to an empty question, which a site refuses if the run does not fit in its `total_epsilon`."""


class NoisySums(Strict):
    sums: list[list[Annotated[float, Field(ge=-1e18, le=1e18)]]]


def summary_noise(privacy: "Privacy") -> float | None:
    """That of all of a client's summaries as one release. The precisions of Gaussian releases add up."""
    if privacy.summary_share is None:
        return None
    assert privacy.epsilon is not None
    return least_noise(privacy.epsilon, 1, 1.0, privacy.delta, privacy.accountant) / math.sqrt(privacy.summary_share)


def noisy_sums(
    federation: Federation, client: int, question: SummaryQuestion, of_all: float, rng: np.random.Generator
) -> NoisySums:
    """One client's answer. A subject's rows each count for their share of one."""
    encoding = federation.preprocessing
    assert isinstance(encoding, TableEncoding)
    units = Units.of(federation.train.of(client), federation.subjects)
    weights = np.repeat(1 / units.sizes, units.sizes)
    quantities = sum(feature.kind != "category" for feature in encoding.features)
    sums = np.zeros((len(question.columns), question.width))
    for chunk in np.array_split(np.arange(len(weights)), 1 + len(weights) * encoding.row_shape[0] // (1 << 22)):
        x, y = (part.numpy() for part in federation.train.examples.take(units.rows[chunk]))
        for place, column in enumerate(question.columns):
            values = (y if column == _TARGET else x[:, column]).astype(np.float64)
            # Stated preprocessing gives every column an input that marks its gaps.
            known = np.isfinite(values) & (True if column == _TARGET else x[:, quantities + column] == 0)
            bounds = None if question.bounds is None else question.bounds[place]
            sums[place] += _sums(values[known], weights[chunk][known], bounds)
    sums += rng.standard_normal(sums.shape) * question.noise(of_all) * math.sqrt(len(sums))
    return NoisySums(sums=sums.tolist())


def _sums(values: Floats, weights: Floats, bounds: list[float] | None) -> Floats:
    if bounds is None:
        bins = (np.searchsorted(_EDGES, values) - 1).clip(0, len(_EDGES) - 2)
        return np.bincount(bins, weights, len(_EDGES) - 1).astype(np.float64)
    low, high = bounds
    with np.errstate(all="ignore"):
        z = np.nan_to_num((2 * values - low - high) / (high - low)).clip(-1, 1)
    sums: Floats = np.stack([np.ones_like(z), z, 2 * z**2 - 1]) @ weights / math.sqrt(_MOMENTS)
    return sums


def _columns(encoding: TableEncoding, keys: ColumnKeys) -> dict[int, str]:
    """The names of those that hold quantities, by their place among the inputs."""
    quantities = [feature for feature in encoding.features if feature.kind != "category"]
    columns = {place: feature.name for place, feature in enumerate(quantities) if feature.kind != "boolean"}
    return columns | ({_TARGET: keys.targets[0]} if keys.standardizes(bool(encoding.labels)) else {})


def _bounds_from(histogram: Floats, deviation: float) -> list[float] | None:
    """Around the bins that the noise alone would hardly fill. Some values will lie just outside them."""
    if not len(full := np.flatnonzero(histogram > _DEVIATIONS_OF_A_FULL_BIN * deviation)):
        return None
    first = full[0]
    last = full[-1]
    if first == last == len(_POWERS) - 1:
        # Nearly all are zero, as in a column of yes and no.
        return [-1.0, 1.0]
    low, high = float(_EDGES[first]), float(_EDGES[last + 1])
    margin = (high - low) / 4
    return [low - margin, high + margin]


def _mean_and_scale(sums: Floats, bounds: list[float], deviation: float) -> tuple[float, float]:
    """The scale is no smaller than the noise could make it look."""
    count, first, second = sums
    count = max(count, deviation)
    mean = float(np.clip(first / count, -1, 1))
    variance = float(np.clip((second / count + 1) / 2 - mean**2, 0, 1))
    half = (bounds[1] - bounds[0]) / 2
    return bounds[0] + (mean + 1) * half, half * math.sqrt(max(variance, deviation / count, _LEAST_SCALE**2))


def refined(
    privacy: "Privacy",
    experiment: Experiment,
    encoding: TableEncoding,
    ask: Callable[[SummaryQuestion], dict[str, NoisySums]],
    warn: Warn,
) -> TableEncoding:
    """The stated encoding with means and scales from the clients' answers, if the experiment pays for those."""
    source = experiment.data
    keys = source.table() if isinstance(source, Heart) else source
    assert isinstance(keys, ColumnKeys)
    columns = _columns(encoding, keys)
    stated = keys.ranges()
    unbounded = [place for place, name in columns.items() if fold_name(name) not in stated]
    of_all = summary_noise(privacy)
    if preprocessing_to_keep(experiment) is not None or not columns:
        if of_all is not None:
            reason = "the preprocessing of model.weights is kept" if columns else "no column holds quantities"
            raise IgnoredOption("privacy.summary_share", f"would be ignored: {reason}.")
        return encoding
    if of_all is None:
        if unbounded:
            raise _lacking([columns[place] for place in unbounded])
        return encoding

    def total(question: SummaryQuestion) -> tuple[Floats, float]:
        """Of all clients' answers, and the standard deviation of its noise."""
        answers = ask(question)
        for site, answer in answers.items():
            if [*map(len, answer.sums)] != [question.width] * len(question.columns):
                raise SiteError(f"Site {site} gave other summaries than those that it was asked for.")
        deviation = question.noise(of_all) * math.sqrt(len(question.columns) * len(answers))
        return np.sum([answer.sums for answer in answers.values()], 0), deviation

    # Stated bounds are encoded as -2 and 2.
    bounds: dict[int, list[float] | None] = {place: [-2.0, 2.0] for place in columns}
    if unbounded:
        histograms, deviation = total(SummaryQuestion(columns=unbounded))
        bounds |= {place: _bounds_from(own, deviation) for place, own in zip(unbounded, histograms, strict=True)}
    found = {place: own for place, own in bounds.items() if own is not None}
    if lost := [columns[place] for place in columns if place not in found]:
        if _TARGET in columns.keys() - found.keys() or not found:
            raise OptionError("data.bounds", f"should have {some(map(quoted, lost))}: the noise hides their values.")
        warn(
            f"The noise of the summaries hides the values of {some(map(quoted, lost))}, so the model sees only their "
            "gaps. State them in data.bounds, or raise privacy.summary_share."
        )
    moments, deviation = total(SummaryQuestion(columns=[*found], bounds=[*found.values()], is_only=not unbounded))
    changes = {columns[place]: (0.0, float(_EDGES[-1])) for place in columns}
    changes |= {columns[p]: _mean_and_scale(own, found[p], deviation) for p, own in zip(found, moments, strict=True)}
    return _rescaled(encoding, changes, keys.targets[0])


def _rescaled(encoding: TableEncoding, changes: dict[str, tuple[float, float]], target: str) -> TableEncoding:
    """`changes` are means and scales of the columns as `encoding` gives them."""

    def combined(name: str, mean: float, scale: float) -> tuple[float, float]:
        shift, factor = changes.get(name, (0.0, 1.0))
        return mean + shift * scale, scale * factor

    features = [
        each.model_copy(update=dict(zip(("mean", "scale"), combined(each.name, each.mean, each.scale), strict=True)))
        for each in encoding.features
    ]
    mean, scale = combined(target, encoding.target_mean, encoding.target_scale)
    return encoding.model_copy(update={"features": features, "target_mean": mean, "target_scale": scale})


def _lacking(names: list[str]) -> OptionError:
    return OptionError(
        "data.bounds",
        f"lacks {some(map(quoted, names), 30)}, whose means and scales would tell of the rows. State each one's usual "
        f"range from public knowledge, as in data.bounds = {{ {quoted(names[0])} = [0, 100] }}, or its codes in "
        "data.categories. Or set privacy.summary_share = 0.2 to pay for noisy summaries out of the budget, or "
        "privacy.public_summaries = true if exact ones may be disclosed.",
    )


def summarised(privacy: "Privacy", experiment: Experiment, loaded: Loaded) -> Loaded:
    """In a simulation. A resumed run keeps the summaries that it has paid for."""
    federation = loaded.federation
    stated = federation.preprocessing
    assert isinstance(stated, TableEncoding) and isinstance(experiment.data, RowSource)
    randomness = HiddenRandomness.of(privacy.secret, experiment.general.seed)
    taking_part = np.flatnonzero(experiment.clients.included(federation.ids)).tolist()
    if experiment.algorithm.traits().pooled:
        federation = replace(federation, train=federation.train.merged())
        taking_part = [0]

    def ask(question: SummaryQuestion) -> dict[str, NoisySums]:
        of_all = summary_noise(privacy)
        assert of_all is not None
        answers = {}
        for client in taking_part:
            name = federation.ids[client]
            rng = randomness.generator("summaries", question.width, streams.text_key(name))
            answers[name] = noisy_sums(federation, client, question, of_all, rng)
        return answers

    warnings: list[str] = []
    folder = RunReader(experiment.resumed_from) if experiment.resumed_from else None
    if privacy.summary_share is not None and folder is not None and folder.preprocessing.exists():
        encoding = folder.read_preprocessing()
    else:
        encoding = refined(privacy, experiment, stated, ask, warnings.append)
    if encoding is stated:
        return loaded
    loaded = experiment.data.load(replace(simulation_reading(experiment), earlier=encoding))
    loaded.remarks.warnings.extend(warnings)
    return loaded
