"""The functions that prepare, start and open runs."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedkeel.core.algorithm import Algorithm
from fedkeel.core.options import keys_of, nearest
from fedkeel.errors import ExperimentError, ModelError, RunWarning
from fedkeel.runs.experiment import General
from fedkeel.runs.parse import TABLES, Given, known_keys
from fedkeel.runs.progress import complete
from fedkeel.runs.result import Result, load_result
from fedkeel.runs.run import open_run
from fedkeel.runs.setup import describe_data
from fedkeel.runs.tables import Tables, assign, read_tables

Place = str | PathLike[str]


def fit(
    model: nn.Module,
    clients: Sequence[Any] | Mapping[Any, Any],
    algorithm: Algorithm | str = "fedavg",
    *,
    rounds: int,
    test: Any = None,
    loss: Callable[[Any, Tensor], Tensor] | str | None = None,
    out: Place | None = None,
    resume: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> Result:
    """Train a copy of `model`, starting from its weights.

    Args:
        clients: A list, or a mapping from ids, of `(x, y)` arrays or `torch.utils.data.Dataset`s.
        algorithm: Such as `fedkeel.FedAdam(lr=0.01)`, or a name.
        test: One `(x, y)` or Dataset, or one for each client in the form of `clients`.
        loss: A function of outputs and targets that gives the batch's mean, or a built-in loss's name.
            By default cross-entropy for integer targets, and mean squared error for floats.
        out: A run folder to write. Without it nothing is written.
        resume: Continue the run in `out`, if there is one.
        progress: Show a progress bar on stderr. By default, if that is a terminal.
        settings: Any key of an experiment file, with an underscore for the dot: `local_lr`, `seed`.

    Example:
        >>> import torch, fedkeel
        >>> x = torch.linspace(-1, 1, 40)[:, None]
        >>> clients = [(x[:20], 3 * x[:20]), (x[20:], 3 * x[20:])]
        >>> result = fedkeel.fit(torch.nn.Linear(1, 1), clients, rounds=60, local_lr=0.2)
        >>> round(result.model.weight.item(), 2)
        3.0
    """
    if not isinstance(model, nn.Module):
        raise ModelError(f"model should be a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(algorithm, Algorithm | str):
        raise ExperimentError(f"algorithm should be a name, or an instance such as fedkeel.FedAvg(), not {algorithm}.")
    if not (loss is None or isinstance(loss, str) or callable(loss)):
        raise ModelError(f"loss should be a function or a name, not a {type(loss).__name__}.")
    values: dict[str, Any] = {"rounds": rounds}
    if any(parameter.dtype == torch.float64 for parameter in model.parameters()):
        values["dtype"] = "float64"
    if isinstance(algorithm, str):
        values["algorithm"] = {"name": algorithm}
    elif "algorithm_name" in settings:
        raise ExperimentError("algorithm_name would be ignored: the algorithm is fit's third argument.")
    for keyword, value in settings.items():
        if value is not None:
            assign(values, _experiment_key(keyword), _in_words(value))
    given = Given(model, loss, clients, test, algorithm if isinstance(algorithm, Algorithm) else None)
    return _complete(read_tables(values), out, resume, progress, given)


def _in_words(value: Any) -> Any:
    return str(value).removeprefix("torch.") if isinstance(value, torch.device | torch.dtype) else value


def _experiment_key(keyword: str) -> str:
    if keyword in keys_of(General):
        return keyword
    for table in TABLES:
        if keyword.startswith(f"{table}_"):
            return f"{table}.{keyword.removeprefix(f'{table}_')}"
    keywords = [key.replace(".", "_") for key in known_keys()]
    in_a_table = [known for known in keywords if known.endswith(f"_{keyword}")]
    suggestion = f" Did you mean {' or '.join(in_a_table)}?" if in_a_table else nearest(keyword, keywords)
    raise ExperimentError(f"fit has no setting called {keyword}.{suggestion}")


def run(
    experiment: Place | Mapping[str, Any],
    out: Place | None = None,
    resume: bool = False,
    *,
    progress: bool | None = None,
) -> Result:
    """Run an experiment: a TOML file, the name of a bundled example, or a dict shaped like the file.

    The other arguments are those of `fit`.
    """
    return _complete(read_tables(experiment), out, resume, progress, None)


def load(folder: Place, model: nn.Module | None = None) -> Result:
    """Open a run folder, finished or not.

    Args:
        model: A module to put a copy of the weights in. A run made by `fit` needs one for `result.model`.
            For any other, `result.model` rebuilds the module, from the folder's copy of its file if it
            was the user's own.
    """
    return load_result(Path(folder).expanduser(), model)


def init(data: Place, out: Place | None = None, **keys: Any) -> Path:
    """Write a commented experiment for a file, folder or pattern, as `fedkeel init` does, and give its path.

    Args:
        keys: Any key of `[data]`, such as `target`, `client` or `columns`.
    """
    from fedkeel.drafts.draft import write_draft

    draft = write_draft(Path(data), None if out is None else Path(out), read_tables({"data": keys}).values, None)
    for notice in draft.remarks.warnings:
        warnings.warn(notice, RunWarning, stacklevel=2)
    return draft.path


def describe(experiment: Place | Mapping[str, Any]) -> dict[str, Any]:
    """Who holds what, and what looks wrong: the object that `fedkeel data --json` prints."""
    return describe_data(read_tables(experiment))


def _complete(tables: Tables, out: Place | None, resume: bool, progress: bool | None, given: Given | None) -> Result:
    with open_run(tables, None if out is None else Path(out), resume, given) as opened:
        show = sys.stderr is not None and sys.stderr.isatty() if progress is None else progress
        result = complete(opened, show, catch_signals=out is not None)
    for notice in result.summary["warnings"]:
        warnings.warn(notice, RunWarning, stacklevel=3)
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return result
