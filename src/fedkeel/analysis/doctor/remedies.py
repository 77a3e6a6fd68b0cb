"""The settings that answer each cause, worked out from the experiment's own."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedkeel.analysis.doctor.findings import Settings, tidy
from fedkeel.core.options import keys_of
from fedkeel.runs import catalogue

Current = Mapping[str, Any]
"""An experiment's values by dotted key."""

_ENOUGH_CLIENTS = 10


def _default(now: Current, key: str) -> Any:
    return getattr(catalogue.algorithms().get(now["algorithm.name"]), key, None)


def _takes(now: Current, key: str) -> bool:
    kind = catalogue.algorithms().get(now["algorithm.name"])
    return kind is not None and key in keys_of(kind)


def is_adaptive(now: Current) -> bool:
    return "server.tau" in now


def amplification(now: Current) -> float:
    """The server's steady step over the mean update. Up to 1 it stays among the clients' models."""
    return float(now.get("server.lr", 1.0) / (1 - now.get("server.momentum", 0.0)))


def shorter_server_step(now: Current) -> Settings:
    if "server.lr" not in now or not (is_adaptive(now) or amplification(now) > 1):
        return {}
    usual = _default(now, "lr") or now["server.lr"]
    if is_adaptive(now):
        return {"server.lr": tidy(min(now["server.lr"] / 4, 2 * usual))}
    calmer = {"server.momentum": 0.9} if now.get("server.momentum", 0) > 0.9 else {}
    if "server.momentum" in now:
        return calmer | {"server.lr": tidy(min(now["server.lr"] / (2 if calmer else 4), 0.3))}
    return {"server.lr": 1.0}


def longer_server_step(now: Current) -> Settings:
    if "server.lr" not in now:
        return {}
    if is_adaptive(now):
        usual = _default(now, "lr") or 0
        return {"server.lr": tidy(max(4 * now["server.lr"], usual))} if now["server.lr"] <= usual else {}
    return {"server.lr": tidy(1 - now.get("server.momentum", 0.0))} if amplification(now) < 0.6 else {}


def steadier_moment(now: Current) -> Settings:
    """A long memory, the usual floor under the second moment, and Yogi's rule, under which it cannot collapse."""
    if not is_adaptive(now):
        return {}
    steady: Settings = {"algorithm.name": "fedyogi"} if now["algorithm.name"] == "fedadam" else {}
    if now.get("server.beta2", 0.99) != 0.99:
        steady["server.beta2"] = 0.99
    return steady | ({} if 3e-4 < now["server.tau"] < 3e-3 else {"server.tau": 1e-3})


def usual_penalty(now: Current) -> Settings:
    """Without a value, ADMM and FedDyn derive one from the local rate and steps."""
    if "algorithm.rho" in now:
        return {"algorithm.rho": None, "algorithm.balance": True}
    return {"algorithm.alpha": None} if now["algorithm.name"] == "feddyn" and "algorithm.alpha" in now else {}


def loosened(now: Current) -> Settings:
    """Without the bounds and penalties that could be holding training back."""
    free: Settings = {key: None for key in ("updates.clip", "local.clip") if key in now}
    for key in ("local.weight_decay", "algorithm.mu", "algorithm.l1", "algorithm.l2"):
        if now.get(key, 0) > (0.1 if key == "algorithm.mu" else 1e-3):
            free[key] = tidy(now[key] / 100)
    if now.get("local.lr_decay", 1.0) ** now["rounds"] < 0.01:
        free["local.lr_decay"] = tidy(0.1 ** (1 / now["rounds"])) if now["rounds"] < 100 else 1.0
    return free


def larger_cohort(now: Current, clients: int) -> Settings:
    cohort = now.get("clients.per_round", clients)
    if cohort >= clients:
        return {}
    wanted = max(4 * cohort, _ENOUGH_CLIENTS)
    return {"clients.per_round": wanted if wanted < clients else None}


def leaving_out(now: Current, clients: Sequence[str], population: int) -> Settings:
    excluded = list(dict.fromkeys([*map(str, now.get("clients.exclude", [])), *clients]))
    too_many = now.get("clients.per_round", 0) > population - len(excluded)
    return {"clients.exclude": excluded} | ({"clients.per_round": None} if too_many else {})


def drift_corrections(now: Current) -> list[Settings]:
    """The likeliest first. Those that the experiment's other settings rule out are dropped when they are tried."""
    if _takes(now, "correct_drift"):
        return [] if now.get("algorithm.correct_drift") else [{"algorithm.correct_drift": True}]
    names = ["scaffold", "feddyn", "fedyogi", "fedavgm"]
    return [{"algorithm.name": name} for name in names if name != now["algorithm.name"]]


def less_local_work(now: Current) -> Settings:
    key = "local.epochs" if "local.epochs" in now else "local.steps"
    return {key: max(1, now[key] // 4)} if now.get(key, 1) > 1 else {}


def extrapolation(now: Current) -> list[Settings]:
    """Solvers that look ahead, for an algorithm that does not."""
    if _takes(now, "correct_drift"):
        return []
    return [{"algorithm.name": name, "algorithm.correct_drift": True} for name in ("extragradient", "lippax")]


def stopping_early(now: Current) -> Settings:
    return {} if "early_stopping.patience" in now else {"early_stopping.patience": 10}


def scaled(now: Current, key: str, factor: float) -> Settings:
    return {key: tidy(now[key] * factor)} if key in now else {}
