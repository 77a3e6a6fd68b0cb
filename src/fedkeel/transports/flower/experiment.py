"""The keys of an experiment that a server can honour without its clients' help."""

from collections.abc import Collection, Mapping
from typing import Any

from fedkeel.config import catalogue
from fedkeel.config.choices import APP
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import parse
from fedkeel.config.plug_ins import ROLES
from fedkeel.config.registry import known_keys
from fedkeel.config.tables import assign, read_tables
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.options import OptionError, as_table, nearest
from fedkeel.data.source import Source
from fedkeel.errors import ExperimentError

ALGORITHMS = ("fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad")

_TABLES = ("server", "aggregator")
_KEYWORDS = ("seed", "horizon", "updates_clip", "updates_normalize", "clients_weighting", "clients_exclude")
_ELSEWHERE = "fedkeel deploy runs a whole experiment on Flower."


def experiment_for(
    algorithm: Algorithm | str, rounds: int, settings: Mapping[str, Any], flowers: Collection[str]
) -> Experiment:
    """The app has the data, the model and the local training. `flowers` are Flower's own keywords, for suggestions."""
    name = algorithm.name if isinstance(algorithm, Algorithm) else algorithm
    is_bundled = isinstance(algorithm, str) or type(algorithm) is catalogue.algorithms().get(name)
    if name not in ALGORITHMS or not is_bundled:
        shown = algorithm if isinstance(algorithm, str) else type(algorithm).__name__
        raise ExperimentError(
            f"The Strategy cannot run {shown!r}. The app's clients train in their own way, so it takes only "
            f"{', '.join(ALGORITHMS)}. {_ELSEWHERE}"
        )
    values: dict[str, Any] = {"rounds": rounds, "algorithm": {"name": name}}
    values["server"] = as_table(algorithm) if isinstance(algorithm, Algorithm) else {}
    for keyword, value in settings.items():
        keyword = "aggregator_name" if keyword == "aggregator" else keyword
        if keyword not in _KEYWORDS and not keyword.startswith(tuple(f"{table}_" for table in _TABLES)):
            raise _refusal(keyword, flowers)
        if value is not None:
            assign(values, keyword.replace("_", ".", 1), value)
    experiment = parse(read_tables(values), data=Source())
    if (weighting := experiment.clients.weighting) not in ("size", "uniform"):
        raise OptionError("clients.weighting", f'should be "size" or "uniform" in the Strategy, not "{weighting}".')
    if experiment.server.lookahead:
        reason = "Flower sends its clients the same arrays that it scores and returns"
        raise OptionError("server.lookahead", f"cannot be used in the Strategy: {reason}. {_ELSEWHERE}")
    experiment.start_plug_ins()
    return experiment


def _refusal(keyword: str, flowers: Collection[str]) -> ExperimentError:
    of_experiments = [key.replace(".", "_") for key in known_keys()]
    if keyword in (*of_experiments, *ROLES, "attack", "partition", "sampler") or keyword.startswith(
        tuple(f"{t}_" for t in ("attack", "model", "algorithm", *catalogue.plugins()))
    ):
        return ExperimentError(f"The Strategy cannot honour {keyword}: that is up to the app. {_ELSEWHERE}")
    known = [*flowers, *_KEYWORDS, "aggregator_name", *(key for key in of_experiments if key.startswith(_TABLES))]
    return ExperimentError(f"The Strategy has no setting called {keyword}.{nearest(keyword, known)}")


def recorded(experiment: Experiment, local_lr: Any) -> dict[str, Any]:
    """The tables of the folder's experiment, with nothing that the Strategy did not decide or see."""
    tables = experiment.table()
    kept = {key: tables[key] for key in ("rounds", "horizon", "seed", "algorithm", *_TABLES, "updates")}
    clients = {key: tables["clients"][key] for key in ("weighting", "exclude")}
    local = {"local": {"lr": local_lr}} if isinstance(local_lr, float) else {}
    return kept | {"data": {"name": APP}, "model": {"name": APP, "buffers": "average"}, "clients": clients} | local
