"""The functions that prepare, start and open runs."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedkeel.config import registry
from fedkeel.config.general import General
from fedkeel.config.parse import Given
from fedkeel.config.plug_ins import ROLES
from fedkeel.config.registry import known_keys
from fedkeel.config.solving import given_game
from fedkeel.config.tables import NAMED_BY_OBJECT, Tables, assign, read_tables
from fedkeel.core.algorithm import Algorithm
from fedkeel.core.options import keys_of, nearest
from fedkeel.core.terminal import shows_progress
from fedkeel.data.population import Population
from fedkeel.errors import Error, ExperimentError, ModelError, RunWarning
from fedkeel.factory.setup import describe_data
from fedkeel.runner import run_and_report
from fedkeel.runs.result import Result, load_result

Place = str | PathLike[str]

_SHORT_KEYWORDS = {"sampler": "clients.sampling"} | {table: f"{table}.name" for table in NAMED_BY_OBJECT}


def fit(
    model: nn.Module,
    clients: Sequence[Any] | Mapping[Any, Any] | Population,
    algorithm: Algorithm | str = "fedavg",
    *,
    rounds: int,
    test: Any = None,
    loss: Callable[[Any, Any], Tensor] | str | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    metrics: Mapping[str, Callable[[Any, Any], Any] | str] | None = None,
    extra_tests: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callable[[dict[str, Any], Any], Any] | str] | None = None,
    out: Place | None = None,
    resume: bool = False,
    progress: bool | None = None,
    log_to: str | Sequence[str] = (),
    **settings: Any,
) -> Result:
    """Train a copy of `model`, starting from its weights.

    Args:
        model: Any `nn.Module` but TorchScript. If its weights are float64, so is the run.
        clients: A list, or a mapping from ids, of `(x, y)` arrays, lists of rows, Datasets or DataLoaders. Or a
            `Population`. `x` and `y` may be tuples or dicts, and a step is `loss(model(x), y)`. If a batch is one
            mapping, a step is `model(**batch)`, which returns its own loss.
            No rows are held out unless you ask, or early stopping or LIGHTYEAR needs some.
        algorithm: Such as `fedkeel.FedAdam(lr=0.01)`, or a name.
        rounds: How many to run.
        test: One `(x, y)` or Dataset, or one for each client in the form of `clients`.
        loss: A function of outputs and targets that gives the batch's mean, or a built-in loss's name.
            By default cross-entropy for integer targets, and mean squared error for floats.
        collate: Makes a batch from a list of rows, as a DataLoader's `collate_fn` does.
        metrics: [Functions](plug-ins.md#metrics) `f(outputs, targets)` of a whole set of rows. `{"top2": f}` gives
            `test_top2`.
        extra_tests: Further test sets. `{"noisy": rows}` gives `noisy_accuracy` and the like.
        callbacks: Functions `f(line, model)`, called after each round with its metrics. `True` stops the run.
        out: A run folder to write. Without it nothing is written.
        resume: Continue the run in `out`, if there is one.
        progress: Show a progress bar on stderr. By default, if that is a terminal.
        log_to: `tensorboard`, `mlflow` or both, to send them the metrics. It needs `out`.
        settings: Any key of an experiment file, with an underscore for the dot: `local_lr`, `seed`. Also
            `aggregator`, `attack`, `partition` and `sampler`, each a name or [your own](plug-ins.md).

    Example:
        >>> import torch, fedkeel
        >>> x = torch.linspace(-1, 1, 40)[:, None]
        >>> clients = [(x[:20], 3 * x[:20]), (x[20:], 3 * x[20:])]
        >>> result = fedkeel.fit(torch.nn.Linear(1, 1), clients, rounds=60, local_lr=0.2)
        >>> round(result.model.weight.item(), 2)
        3.0
    """
    settings |= {"collate": collate, "metrics": metrics, "extra_tests": extra_tests, "callbacks": callbacks}
    tables, given = fit_experiment("fit", model, clients, algorithm, rounds=rounds, test=test, loss=loss, **settings)
    return _complete(tables, out, resume, progress, log_to, given)


def fit_experiment(
    caller: str,
    model: nn.Module,
    clients: Any,
    algorithm: Algorithm | str,
    /,
    *,
    rounds: int,
    test: Any = None,
    loss: Any = None,
    collate: Any = None,
    **settings: Any,
) -> tuple[Tables, Given]:
    """What the arguments of `fit` stand for. `compare` takes the same ones."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"model should be a torch.nn.Module, not a {type(model).__name__}.")
    if not (loss is None or isinstance(loss, str) or callable(loss)):
        raise ModelError(f"loss should be a function or a name, not a {type(loss).__name__}.")
    given = Given(model, loss, clients, test, algorithm if isinstance(algorithm, Algorithm) else None, collate=collate)
    return _tables(caller, model, algorithm, rounds, settings), given


def solve(
    function: Callable[..., Tensor],
    start: Any,
    clients: Sequence[Any] | Mapping[Any, Any],
    algorithm: Algorithm | str = "extragradient",
    *,
    rounds: int,
    adversary: Any = None,
    solution: Any = None,
    test: Any = None,
    out: Place | None = None,
    resume: bool = False,
    progress: bool | None = None,
    log_to: str | Sequence[str] = (),
    **settings: Any,
) -> Result:
    """Find an equilibrium of the clients' mean operator, or of a min-max loss. The other arguments are `fit`'s.

    Args:
        function: An operator `F(x, batch)` that gives a tensor shaped like x. With an adversary, a loss
            `f(model, adversary, batch)` that the first lowers and the second raises. Either is a mean over the batch.
        start: The first x or, with an adversary, a tensor or a module. `result.model` is where it ends.
        clients: As for `fit`, when a batch is a pair `(x, y)`. Or one array for each, when it is a tensor of rows.
        adversary: A tensor or a module. `result.adversary` has its final tensors by name.
        solution: Where `start` should end, if that is known, so that the run reports its `distance`.
        test: Rows on which to score a module that predicts their targets.
        settings: Also `constraints` and `rates`, as in an experiment file.

    Example:
        >>> import torch, fedkeel
        >>> clients = [torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, -4.0]])]
        >>> def operator(x, batch):
        ...     return x - batch.mean(0)
        >>> result = fedkeel.solve(operator, torch.zeros(2), clients, rounds=40, local_lr=0.5)
        >>> result.model.round(decimals=2).tolist()
        [2.0, -1.0]
    """
    given = given_game(function, start, clients, adversary, solution, test)
    given = replace(given, algorithm=algorithm if isinstance(algorithm, Algorithm) else None)
    return _complete(_tables("solve", start, algorithm, rounds, settings), out, resume, progress, log_to, given)


def _tables(caller: str, start: Any, algorithm: Algorithm | str, rounds: int, settings: Mapping[str, Any]) -> Tables:
    if not isinstance(algorithm, Algorithm | str):
        raise ExperimentError(f"algorithm should be a name, or an instance such as fedkeel.FedAvg(), not {algorithm}.")
    values: dict[str, Any] = {"rounds": rounds}
    parts = start.parameters() if isinstance(start, nn.Module) else [start]
    if any(str(getattr(part, "dtype", "")).endswith("float64") for part in parts):
        values["dtype"] = "float64"
    if isinstance(algorithm, str):
        values["algorithm"] = {"name": algorithm}
    if "algorithm_name" in settings:
        raise ExperimentError(f"{caller} has no setting called algorithm_name. Its argument is called algorithm.")
    for keyword, value in settings.items():
        if keyword in NAMED_BY_OBJECT and isinstance(value, Mapping):
            values[keyword] = {**value, **values.get(keyword, {})}
        elif value is not None:
            assign(values, _experiment_key(caller, keyword), _in_words(value))
    return read_tables(values)


def _in_words(value: Any) -> Any:
    return str(value).removeprefix("torch.") if isinstance(value, torch.device | torch.dtype) else value


def _experiment_key(caller: str, keyword: str) -> str:
    if keyword in (*keys_of(General), "constraints", "rates", *ROLES):
        return keyword
    if keyword in _SHORT_KEYWORDS:
        return _SHORT_KEYWORDS[keyword]
    for table in registry.tables():
        if keyword.startswith(f"{table}_"):
            return f"{table}.{keyword.removeprefix(f'{table}_')}"
    keywords = [key.replace(".", "_") for key in known_keys()]
    in_a_table = [known for known in keywords if known.endswith(f"_{keyword}")]
    in_a_table = [table for table in ROLES if table == f"{keyword}s"] or in_a_table
    suggestion = (
        f" Did you mean {' or '.join(in_a_table)}?"
        if in_a_table
        else nearest(keyword, [*keywords, *ROLES, *_SHORT_KEYWORDS])
    )
    raise ExperimentError(f"{caller} has no setting called {keyword}.{suggestion}")


def run(
    experiment: Place | Mapping[str, Any],
    out: Place | None = None,
    resume: bool = False,
    *,
    progress: bool | None = None,
    log_to: str | Sequence[str] = (),
) -> Result:
    """Run an experiment: a TOML file, the name of a bundled example, or a dict shaped like the file.

    The other arguments are those of `fit`.
    """
    return _complete(read_tables(experiment), out, resume, progress, log_to, None)


def load(folder: Place, model: nn.Module | None = None) -> Result:
    """Open a run folder, finished or not.

    Args:
        model: A module to put a copy of the weights in. A run made by `fit` needs one for `result.model`.
            For any other, `result.model` rebuilds the module, from the folder's copy of its file if it
            was the user's own.
    """
    if not isinstance(model, nn.Module | None):
        raise ModelError(f"model should be a torch.nn.Module, not a {type(model).__name__}.")
    return load_result(_path("folder", folder), model)


def init(data: Place, out: Place | None = None, **keys: Any) -> Path:
    """Write a commented experiment for a file, folder or pattern, as `fedkeel init` does, and give its path.

    Args:
        out: The file to write, which must not exist. By default the data's name, with `.toml`.
        keys: Any key of `[data]`, such as `target`, `client` or `columns`. Nothing is asked for.
    """
    from fedkeel.drafts.draft import write_draft

    wishes = read_tables({"data": keys}).values
    draft = write_draft(_path("data", data), None if out is None else _path("out", out), wishes, None)
    _warn(draft.remarks.warnings)
    return draft.path


def describe(experiment: Place | Mapping[str, Any]) -> dict[str, Any]:
    """Who holds what, and what looks wrong: the object that `fedkeel data --json` prints."""
    return describe_data(read_tables(experiment))


def report(*runs: Place, out: Place | None = None, export: str | Sequence[str] = ()) -> Path:
    """Write one page about run folders, or folders of them, as `fedkeel report` does, and give its path.

    Args:
        out: By default `report.html`: in the folder if one is named, or else in the working directory.
        export: Any of `svg`, `pdf` and `csv`, to write the figures or their numbers in a folder beside the page.
    """
    from fedkeel.reports.write import write_report

    page, damage = write_report(runs, out, export)
    _warn(damage)
    return page


def _path(argument: str, place: Place) -> Path:
    if not isinstance(place, str | PathLike):
        raise Error(f"{argument} should be a path, not a {type(place).__name__}.")
    return Path(place).expanduser()


def _warn(notices: Sequence[str], depth: int = 1) -> None:
    """At the user's line, which is `depth` calls above the caller."""
    for notice in notices:
        warnings.warn(notice, RunWarning, stacklevel=depth + 2)


def _complete(
    tables: Tables,
    out: Place | None,
    resume: bool,
    progress: bool | None,
    log_to: str | Sequence[str],
    given: Given | None,
) -> Result:
    if given is not None and out is None and "checkpoint_every" in tables.values:
        _warn(["checkpoint_every has no effect without a run folder in out."], depth=2)
    folder = None if out is None else _path("out", out)
    result = run_and_report(tables, folder, resume, given, shows_progress(progress), log_to)
    _warn(result.summary["warnings"], depth=2)
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return result
