"""The public Python names. What this file does not list is private."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

from generators.markdown import joined, meanings, prose, table

import fedkeel
from fedkeel import devices, ondevice, testing
from fedkeel.core.algorithm import Accepted, Cohort, Context, Local, Operators
from fedkeel.core.batch import Batch, Forward
from fedkeel.core.domain import Domain
from fedkeel.core.layout import Layout
from fedkeel.core.moves import Moves
from fedkeel.core.peers import Peers
from fedkeel.core.subspace import Subspace
from fedkeel.diagnosis.findings import Diagnosis, Finding
from fedkeel.studies.compare import Comparison
from fedkeel.studies.ranking import Outcome
from fedkeel.studies.trials import Trial
from fedkeel.studies.tune import Tuning

INTRODUCTION = """
# Python reference

This is all of the [public Python surface](promises.md). A heading without `fedkeel.` is an object that you are
given: its members are public, but not its class or how it is made. The commands call these functions, except
`predict`, `evaluate` and `export`, which are methods of `Result`, and `deploy`, which starts processes and has only its
commands.
"""

FUNCTIONS = ("fit", "solve", "run", "load", "compare", "benefit", "tune", "doctor", "report", "init", "describe")

# Each class with its public members. With "()" first, users call it with those that are its parameters.
RESULTS: dict[type, str] = {
    fedkeel.Result: (
        "status final scores summary history folder model models weights adversary records links predict evaluate "
        "export"
    ),
    Comparison: "summary runs folder columns",
    Outcome: "seed status final summary history folder settings reached",
    Tuning: "metric best trials experiment result notes folder",
    Trial: "number settings status rounds score reached error",
    Diagnosis: "healthy findings round notes controls fixed fix as_dict",
    Finding: "cause clients evidence remedy confirmed",
    fedkeel.Error: "",
    fedkeel.RunWarning: "",
}
OWN_ALGORITHM: dict[type, str] = {
    fedkeel.Algorithm: "traits local_defaults init init_client client round personalise",
    fedkeel.State: "() replace",
    fedkeel.Reply: "() state updates increments scalars weight",
    fedkeel.Traits: "() increments prompt_increments plain_sgd sgd no_momentum exact_uploads full_participation "
    "needs_loss regularised ignores own_models unconstrained solves_games discloses needs personal head "
    "also_global",
    Local: "context ids min_rows lr steps effective_steps descend operators evaluate mean label_counts",
    Batch: "client inputs targets generator forward frozen loss",
    Forward: "outputs logits features",
    Moves: "dense",
    Operators: "__call__ steps normal",
    Cohort: "context lr steps effective_steps last_round aggregate accepted public_gradient scheduled note converged",
    Accepted: "id weight uploads buffers",
    Context: "round horizon seed dtype device layout domain private subspace personal head features classes initial",
    Layout: "names shapes size split",
    Domain: "project",
    Subspace: "size project lift",
    fedkeel.PeerAlgorithm: "mix",
    Peers: "round horizon distances metropolis own_norm own_move",
    fedkeel.Trust: "() weights accepted",
}
ON_DEVICE: dict[type, str] = {
    ondevice.ProximalSolver: "() matrix lam block tolerance condition solve",
    ondevice.Solution: "z error degraded",
}
FOR_DEVICES: dict[type, str] = {
    devices.Server: "() experiment out resume log_to plan preprocessing largest_reply request reply status wait close",
    devices.Receipt: "accepted reason detail",
}


def _strategy() -> type:
    """Its docstring and constructor alone, read from the source so that Flower need not be installed."""
    source = ast.parse(Path(fedkeel.__file__).with_name("flower.py").read_bytes())
    [found] = [node for node in source.body if isinstance(node, ast.ClassDef) and node.name == "Strategy"]
    [init] = [node for node in found.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"]
    scope: dict[str, Any] = {}
    exec(f"from __future__ import annotations\n{ast.unparse(init)}", scope)
    return type("Strategy", (), {"__doc__": ast.get_docstring(found), "__init__": scope["__init__"]})


def algorithms() -> dict[str, type]:
    exported = {name: getattr(fedkeel, name) for name in fedkeel.__all__}
    kinds = {name: kind for name, kind in exported.items() if isinstance(kind, type)}
    return {name: kind for name, kind in kinds.items() if issubclass(kind, fedkeel.Algorithm) and kind.name}


def _title(thing: Any) -> str:
    for module in (fedkeel, testing, ondevice, devices):
        if thing.__name__ in module.__all__:
            return f"{module.__name__}.{thing.__name__}"
    return "fedkeel.flower.Strategy" if thing.__name__ == "Strategy" else thing.__name__


def sections() -> dict[str, dict[Any, str]]:
    return {
        "Functions": {getattr(fedkeel, name): "()" for name in FUNCTIONS},
        "Clients on demand": {fedkeel.Population: "()"},
        "Results and errors": RESULTS,
        "Writing an algorithm": OWN_ALGORITHM | {testing.check_algorithm: "()"},
        "Flower": {_strategy(): "()"},
        "On a device": ON_DEVICE,
        "A server for devices": FOR_DEVICES,
    }


def _parameters(thing: Any, only: list[str] | None = None) -> list[inspect.Parameter]:
    """Without annotations, whose text depends on the Python version."""
    found = inspect.signature(thing).parameters.values()
    kept = [
        one for one in found if one.name != "self" and (not only or one.name in only or one.kind is one.VAR_KEYWORD)
    ]
    return [one.replace(annotation=one.empty) for one in kept]


def _signature(name: str, parameters: list[inspect.Parameter]) -> str:
    return f"{name}{inspect.Signature(parameters)}".replace("<factory>", "...")


def _member(kind: type, name: str) -> tuple[str, str]:
    member = getattr(kind, name, None)
    if isinstance(member, FunctionType):
        arguments = [f"`{key}`: {text}" for key, text in meanings(member).items()]
        return f"`{_signature(name, _parameters(member))}`", "<br>".join([*prose(member), *arguments])
    texts = [meanings(kind, (section,)).get(name) for section in ("Args:", "Attributes:")]
    texts += prose(member) if hasattr(member, "__get__") else []
    return f"`{name}`", "<br>".join(filter(None, texts))


def _entry(thing: Any, listed: str) -> Iterator[str]:
    members = listed.removeprefix("()").split()
    yield f"### `{_title(thing)}`"
    if listed.startswith("()"):
        signature = _signature(thing.__name__, _parameters(thing, members))
        yield f"```text\n{textwrap.fill(signature, 100, subsequent_indent='    ')}\n```"
    yield from prose(thing)
    rows = [_member(thing, name) for name in members] or [(f"`{key}`", text) for key, text in meanings(thing).items()]
    yield table(("Name", "Meaning"), [row for row in rows if row[1]])
    if others := [name for name, meaning in rows if not meaning]:
        yield f"It also has {', '.join(others)}."


def page() -> str:
    parts = [INTRODUCTION]
    for heading, things in sections().items():
        parts += [f"## {heading}", *(part for thing, listed in things.items() for part in _entry(thing, listed))]
    rows = [
        (f"`{_signature(f'fedkeel.{name}', _parameters(kind))}`", f"[`{kind.name}`](keys.md#algorithm-{kind.name})")
        for name, kind in algorithms().items()
    ]
    remark = "Their arguments are their keys, those of `[server]` included. `local` and `centralized` go by name."
    return joined([*parts, "## Algorithms", remark, table(("Class", "Keys"), rows)])


def _call(title: str, parameters: list[inspect.Parameter]) -> Iterator[str]:
    for position, one in enumerate(parameters, 1):
        yield f"python {title}({one.name})" + f" at {position}" * (one.kind is one.POSITIONAL_OR_KEYWORD)


def promises() -> Iterator[str]:
    # It is one of `compare`'s `*arguments`, which the signature does not show.
    yield "python fedkeel.compare(algorithms) at 2"
    everything = {thing: listed for things in sections().values() for thing, listed in things.items()}
    for thing, listed in (everything | dict.fromkeys(algorithms().values(), "()")).items():
        members, title = listed.removeprefix("()").split(), _title(thing)
        yield f"python {title}"
        if listed.startswith("()"):
            yield from _call(title, parameters := _parameters(thing, members))
            members = [name for name in members if name not in [one.name for one in parameters]]
        for name in members:
            declared = any(name in inspect.get_annotations(owner) for owner in thing.__mro__)
            if declared or hasattr(thing, name) or name in meanings(thing):
                yield f"python {title}.{name}"
            if isinstance(member := getattr(thing, name, None), FunctionType):
                yield from _call(f"{title}.{name}", _parameters(member))
