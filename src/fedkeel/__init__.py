"""Federated training on PyTorch that is fast, checked, and resumable."""

import importlib
from typing import TYPE_CHECKING, Any

from fedkeel.errors import Error, RunWarning

if TYPE_CHECKING:
    from fedkeel.algorithms.adaptive import FedAdagrad, FedAdam, FedYogi
    from fedkeel.algorithms.admm import ADMM
    from fedkeel.algorithms.fedavg import FedAvg, FedAvgM
    from fedkeel.algorithms.feddyn import FedDyn
    from fedkeel.algorithms.fednova import FedNova
    from fedkeel.algorithms.fedprox import FedProx
    from fedkeel.algorithms.fedsub import FedSub
    from fedkeel.algorithms.scaffold import Scaffold
    from fedkeel.algorithms.ssf import SSF
    from fedkeel.api import describe, fit, init, load, run
    from fedkeel.core.algorithm import Algorithm, Reply, Traits
    from fedkeel.core.state import State
    from fedkeel.runs.result import Result

__version__ = "0.1.0"

__all__ = [
    "ADMM",
    "SSF",
    "Algorithm",
    "Error",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedDyn",
    "FedNova",
    "FedProx",
    "FedSub",
    "FedYogi",
    "Reply",
    "Result",
    "RunWarning",
    "Scaffold",
    "State",
    "Traits",
    "describe",
    "fit",
    "init",
    "load",
    "run",
]

# Importing torch takes seconds, so each name's module is loaded when the name is first used.
_HOMES = {
    "algorithms.adaptive": ("FedAdagrad", "FedAdam", "FedYogi"),
    "algorithms.admm": ("ADMM",),
    "algorithms.fedavg": ("FedAvg", "FedAvgM"),
    "algorithms.feddyn": ("FedDyn",),
    "algorithms.fednova": ("FedNova",),
    "algorithms.fedprox": ("FedProx",),
    "algorithms.fedsub": ("FedSub",),
    "algorithms.scaffold": ("Scaffold",),
    "algorithms.ssf": ("SSF",),
    "api": ("describe", "fit", "init", "load", "run"),
    "core.algorithm": ("Algorithm", "Reply", "Traits"),
    "core.state": ("State",),
    "runs.result": ("Result",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"fedkeel.{module}"), name)
        raise AttributeError(f"module 'fedkeel' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
