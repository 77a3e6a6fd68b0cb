"""The labelled variants of a study, each checked by two rounds of training, and all on the same rows."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from fedkeel.config import catalogue
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables, with_values
from fedkeel.core import file_names, usercode
from fedkeel.core.options import OptionError, nearest
from fedkeel.data.source import DEFAULT_VALIDATION_FRACTION, RowSource
from fedkeel.errors import Error, ExperimentError
from fedkeel.runs.opening import open_run
from fedkeel.storage.identity import hashes_of
from fedkeel.studies.measure import Measure, find_measure, no_measure
from fedkeel.studies.settings import Settings
from fedkeel.studies.variants import Variant, vary

Algorithms = str | Sequence[str] | Mapping[str, Mapping[str, Any]] | None

# A label names a folder and is printed, so it has nothing that a file system or a terminal would act on.
_LABEL = re.compile(r"\w[\w ,.+=()@-]{0,59}(?<![ .])")
_FILES = ("comparison.json", "report.html", "report-files")
_FRACTION = "data.validation_fraction"


@dataclass(frozen=True)
class Candidate:
    """A variant that is known to run.

    Attributes:
        settings: What makes it differ from the experiment. Tuning leaves these alone.
        scores: The keys of its numeric scores.
        hashes: Of its data, initial model, device and code.
        seconds: A rough guess at one run's length, good only for deciding how many processes to start.
        remarks: Warnings about its data.
    """

    label: str
    settings: Settings
    variant: Variant
    scores: list[str]
    hashes: dict[str, str]
    device: str
    seconds: float
    remarks: list[str]

    @property
    def source(self) -> RowSource | None:
        data = self.variant.experiment.data
        return data if isinstance(data, RowSource) else None

    def tables(self, seed: int, settings: Settings) -> Tables:
        return with_values(self.variant.tables, {**settings, "seed": seed})


def dotted_settings(table: Mapping[str, Any], prefix: str = "") -> Settings:
    """Nested or dotted keys as dotted ones. TOML has no null, so an empty table removes what it names."""
    settings: Settings = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            settings |= dotted_settings(value, f"{prefix}{key}.") if value else {f"{prefix}{key}": None}
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def labelled_settings(tables: Tables, algorithms: Algorithms) -> dict[str, Settings]:
    """A name stands for its algorithm, with the overrides in `[compare.NAME]`. Any other label needs overrides."""
    written = tables.values.get("compare", {})
    if not isinstance(written, Mapping):
        raise OptionError("compare", "should hold a table for each variant, as in [compare.fedadam].")
    if isinstance(algorithms, str):
        algorithms = [name.strip() for name in algorithms.split(",")]
    if not isinstance(algorithms, Iterable | None):
        raise ExperimentError(f'algorithms should list names, as in ["fedavg", "scaffold"], and not be {algorithms!r}.')
    if not (names := list(written if algorithms is None else algorithms)):
        raise ExperimentError("Name what to compare, as in --algorithms fedavg,scaffold, or in [compare.NAME] tables.")
    given, known = algorithms if isinstance(algorithms, Mapping) else {}, catalogue.algorithms()
    found: dict[str, Settings] = {}
    for name in names:
        if not isinstance(name, str):
            raise ExperimentError(f'An algorithm is given by its name, such as "fedavg", not as {name!r}.')
        label = name.rpartition(":")[2] if usercode.is_reference(name) else name
        settings: Settings = {"algorithm.name": name} if name in known or label != name else {}
        if not (settings or name in written or name in given):
            choices = [*known, *(other for other in written if other not in known)]
            raise ExperimentError(
                f"{name!r} is neither an algorithm nor the label of a [compare.NAME] table.{nearest(name, choices)} "
                f"The choices are: {', '.join(choices)}."
            )
        _check_label(label, found)
        for table in (written.get(label, {}), given.get(name, {})):
            if not isinstance(table, Mapping):
                raise OptionError(f"compare.{label}", "should be a table of settings, as in [compare.fedadam].")
            settings |= dotted_settings(table)
        if "seed" in settings:
            raise OptionError(f"compare.{label}.seed", "cannot be set: every variant runs with the same seeds.")
        found[label] = settings
    return found


def _check_label(label: str, earlier: Mapping[str, Any]) -> None:
    if not _LABEL.fullmatch(label) or file_names.folded(label) in _FILES:
        raise ExperimentError(
            f"The label {label!r} cannot name a folder. Use up to 60 letters, digits, spaces and _,.+=()@-, "
            "starting with a letter or digit."
        )
    # Elsewhere a label such as aux names a folder like any other.
    if os.name == "nt" and (reason := file_names.obstacle(label)):
        raise ExperimentError(f"The label {label!r} cannot name a folder: {reason}. Use another in [compare.NAME].")
    if clash := file_names.first_clash([*earlier, label]):
        spelt = "" if clash[0] == label else f", since on macOS or Windows its folder is that of {clash[0]}"
        raise ExperimentError(f"{label} is named twice{spelt}. Give each variant its own label, with [compare.NAME].")


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Say in an error which of many runs it is about."""
    try:
        yield
    except Error as failure:
        kind = ExperimentError if isinstance(failure, OptionError) else type(failure)
        raise kind(f"{subject}: {failure}") from failure


def _try_out(tables: Tables, label: str, settings: Settings) -> Candidate:
    facts: dict[str, Any] = {}

    def two_rounds(varied: Tables) -> Experiment:
        with open_run(varied, None, False) as run:
            # The first round pays for imports and caches, and would make any run look long.
            clock = [time.process_time(), *(time.process_time() for _ in islice(run.rounds(), 2))]
            facts["seconds"] = (clock[-1] - clock[-2]) * run.experiment.general.rounds
            facts["scores"] = [key for key, value in run.finish().final.items() if not isinstance(value, str | list)]
            facts.update(hashes=hashes_of(run.experiment, run.problem), device=run.problem.model.device.type)
            facts["remarks"] = list(run.setup.remarks.warnings)
            return run.experiment

    with concerning(label):
        try:
            return Candidate(label, settings, vary(tables, settings, two_rounds), **facts)
        except OptionError as refusal:
            if refusal.setting not in catalogue.plugins() or "algorithm.name" not in settings:
                raise
            remedy = f"To run it without, put {refusal.key} = {{}} in [compare.{label}]."
            raise ExperimentError(f"{refusal} {remedy}") from None


def check_candidates(
    tables: Tables, variants: Mapping[str, Settings], metric: str | None, tuning: bool
) -> tuple[list[Candidate], Measure]:
    """If anyone needs validation rows, the same ones are held out for all."""
    # A fault of the experiment itself is not put down to the first variant.
    parse(with_values(tables, {"compare": None}))
    candidates = [_try_out(tables, label, settings) for label, settings in variants.items()]
    shared = {e.label: e.source.validation_fraction for e in candidates if e.source and _FRACTION not in e.settings}
    fraction, keys = max(shared.values(), default=0), [key for candidate in candidates for key in candidate.scores]
    measure = find_measure(keys, metric)
    if measure is None or (tuning and measure.for_choosing.key not in keys):
        fraction = fraction or DEFAULT_VALIDATION_FRACTION
    for position, candidate in enumerate(candidates):
        if shared.get(candidate.label, fraction) != fraction:
            again = _try_out(tables, candidate.label, candidate.settings | {_FRACTION: fraction})
            candidates[position] = replace(again, settings=candidate.settings)
    keys = [key for candidate in candidates for key in candidate.scores]
    if (measure := find_measure(keys, metric)) is None:
        raise no_measure(keys, metric)
    for candidate in candidates if tuning else ():
        if measure.for_choosing.key not in candidate.scores:
            advice = f"Raise {_FRACTION}, or choose" if candidate.source else "Choose"
            raise ExperimentError(
                f"{candidate.label} cannot be tuned: it has no {measure.for_choosing}. {advice} another metric."
            )
    return candidates, measure
