"""The page of combinations. Every cell is the answer of the checks that a run goes through."""

import copy
import itertools
import re
from typing import Any

from fedkeel.config import catalogue
from fedkeel.config.conflicts import conflicts_with_population, refuse
from fedkeel.config.parse import parse
from fedkeel.config.tables import assign, read_tables
from fedkeel.core.options import OptionError

Settings = dict[str, Any]

CLIENTS = 8

_SPEEDS = {"distribution": "uniform", "low": 0.1, "high": 1.5, "per": "visit"}

_VARIANTS: list[tuple[str, str, Any]] = [
    ("admm", "solver", "lbfgs"),
    ("admm", "l1", 0.001),
    *((name, "preset", "network") for name in ("admm", "scaffold", "ssf")),
    ("dual_averaging", "l1", 0.001),
    *((name, "correct_drift", True) for name in ("extragradient", "lippax", "lippax_adaptive", "ogda")),
]
ALGORITHMS: dict[str, Settings] = {f"`{name}`": {"algorithm.name": name} for name in catalogue.algorithms()} | {
    f"`{name}` with `{value if isinstance(value, str) else key}`": {"algorithm.name": name, f"algorithm.{key}": value}
    for name, key, value in _VARIANTS
}
"""Every name, and the keys that change what an algorithm goes with."""

SECTIONS: dict[str, dict[str, tuple[str, Settings]]] = {
    "Clients and local training": {
        "Some clients": ("`clients.per_round`", {"clients.per_round": 5}),
        "Lost replies": ("`clients.failure_rate`", {"clients.failure_rate": 0.3}),
        "Deadline": (
            "`clients.deadline`, with speeds",
            {"clients.deadline": 2.5, "clients.groups": [{"seconds_per_step": _SPEEDS}]},
        ),
        "Sampling by size": ('`clients.sampling = "size"`', {"clients.per_round": 5, "clients.sampling": "size"}),
        "Sampling by merit": (
            '`clients.sampling = "quality"` or `"reliability"`',
            {"clients.per_round": 5, "clients.sampling": "quality"},
        ),
        "Weighting by merit": ('`clients.weighting = "quality"` or `"reliability"`', {"clients.weighting": "quality"}),
        "Momentum": ("`local.momentum`", {"local.momentum": 0.5}),
        "Adam": ('`local.optimizer = "adam"` or `"adamw"`', {"local.optimizer": "adam"}),
        "Accumulation": ("`local.accumulate`", {"local.accumulate": 2}),
        "Gradient clip": ("`local.clip`", {"local.clip": 0.1}),
        "Server schedule": ("`server.warmup` or `server.schedule`", {"server.warmup": 2}),
        "Server momentum": ("`server.momentum` or `server.lookahead`", {"server.lookahead": 0.5}),
    },
    "Updates, defences and privacy": {
        "Update clip": ("`updates.clip`", {"updates.clip": 0.01}),
        "Normalize": ("`updates.normalize`", {"updates.normalize": 0.1}),
        "float16": ('`updates.compress = "float16"`', {"updates.compress": "float16"}),
        "Top-k": ('`updates.compress = "topk"`', {"updates.compress": "topk"}),
        "Secure aggregation": ("`updates.secure`", {"updates.secure": True}),
        "Robust rule": ("An `aggregator.name` other than the algorithm's own", {"aggregator.name": "median"}),
        "Attack": ("`[attack]`", {"attack.name": "sign_flip"}),
        "Central privacy": ('`privacy.at = "server"`', {"privacy.noise": 0.05, "privacy.at": "server"}),
        "Local privacy": ('`privacy.at = "client"`', {"privacy.noise": 0.05, "privacy.at": "client"}),
        "Privacy for each row": ('`privacy.unit = "row"`', {"privacy.noise": 0.05, "privacy.unit": "row"}),
    },
    "Models, games and engines": {
        "Personal layers": ("`model.personal`", {"model.personal": ["*.bias"]}),
        "Local buffers": ('`model.buffers = "local"`', {"model.buffers": "local"}),
        "Fine-tuning": ("`[fine_tuning]`", {"fine_tuning.epochs": 1}),
        "Early stopping": ("`[early_stopping]`", {"early_stopping.patience": 1, "early_stopping.min_delta": 10.0}),
        "Constraints": ("`[[constraints]]`", {"constraints": [{"name": "ball", "radius": 1.0}]}),
        "Rates": ("`[rates]`", {"rates": {"*bias": 0.5}}),
        "Bounded game": ('`game.name = "fair"` or `"worst"`', {"game.name": "worst"}),
        "Free game": ('`game.name = "gan"`, or a game of your own', {"game.name": "gan", "game.hidden": [4]}),
        "Device": ('`engine.name = "device"`', {"engine.name": "device"}),
        "Ray": ('`engine.name = "ray"`', {"engine.name": "ray"}),
        "Flower": (
            '`engine.name = "flower"`, by `fedkeel deploy`',
            {"engine.name": "flower", "engine.sites": [f"site {number}" for number in range(CLIENTS)]},
        ),
    },
}
"""For each column: what it stands for, and one example of that."""

FEATURES = {label: settings for section in SECTIONS.values() for label, (_, settings) in section.items()}

_INTRODUCTION = """# Combinations

Settings that would give a wrong answer together, or in which one would have no effect, are refused before anything is
written. In these tables ✓ means that the two go together, and that the run resumes bit for bit. A number is the
[reason](#reasons) why they do not. Each cell is the answer of the checks that a run goes through.

Refusals that depend on the model or the data are not shown. For instance, under privacy BatchNorm needs
`model.buffers = "local"`, the default score of `lightyear` needs a hidden layer, and a robust rule needs enough replies
for its `faulty`. Clients that are made on demand have [refusals of their own](scale.md#a-million-clients)."""


def with_settings(base: dict[str, Any], *changes: Settings) -> dict[str, Any]:
    values = copy.deepcopy(base)
    for key, value in itertools.chain(*(settings.items() for settings in changes)):
        assign(values, key, value)
    return values


def refusal(*changes: Settings) -> OptionError | None:
    """What a run on `CLIENTS` clients would be refused with. No data is read, and no engine is imported."""
    at_sites = any(settings.get("engine.name") == "flower" for settings in changes)
    base = {"rounds": 3, "data": {"name": "arrays", "path": None if at_sites else "rows.npz"}}
    try:
        experiment = parse(read_tables(with_settings(base, *changes)))
        refuse(conflicts_with_population(experiment, CLIENTS))
    except OptionError as refused:
        return refused
    return None


def _reason(refused: OptionError, algorithm: str) -> str:
    """The complaint without the names that the cell's row and column give already."""
    before, colon, after = refused.complaint.partition(": ")
    reason = (after if colon else f"{refused.setting} {before}").removesuffix(" Remove it.")
    if before == "would be ignored":
        reason = f"it would be ignored: {re.sub(rf'^{algorithm} ', 'the algorithm ', reason)}"
    reason = re.sub(r'\b[a-z]+\.[a-z_]+( = "\w+")?', r"`\g<0>`", reason)
    return reason[0].upper() + reason[1:]


def _table(corner: str, columns: list[str], rows: dict[str, list[str]]) -> str:
    lines = [[corner, *columns], ["---"] * (1 + len(columns)), *([label, *cells] for label, cells in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page() -> str:
    reasons: dict[str, int] = {}

    def cell(first: Settings, second: Settings) -> str:
        if first is second or any(first[key] != second[key] for key in first.keys() & second.keys()):
            return ""
        if (refused := refusal(first, second)) is None:
            return "✓"
        return str(reasons.setdefault(_reason(refused, first.get("algorithm.name", "fedavg")), len(reasons) + 1))

    parts = [_INTRODUCTION]
    for title, section in SECTIONS.items():
        alike: dict[tuple[str, ...], list[str]] = {}
        for name, algorithm in ALGORITHMS.items():
            alike.setdefault(tuple(cell(algorithm, FEATURES[label]) for label in section), []).append(name)
        others = {label: [cell(FEATURES[label], FEATURES[column]) for column in section] for label in FEATURES}
        parts += [
            f"## {title}",
            _table("Column", ["Stands for"], {label: [meaning] for label, (meaning, _) in section.items()}),
            _table("Algorithm", [*section], {", ".join(names): [*cells] for cells, names in alike.items()}),
            "With `fedavg`, these go with one another and with every other column of this page, except as follows.",
            _table("Together with", [*section], {k: v for k, v in others.items() if any(map(str.isdigit, v))}),
        ]
    parts += ["## Reasons", "\n".join(f"{number}. {reason}" for reason, number in reasons.items())]
    return "\n\n".join(parts) + "\n"
