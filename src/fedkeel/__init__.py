"""Federated training on PyTorch that is fast, checked, and resumable."""

import importlib
from typing import TYPE_CHECKING, Any

from fedkeel.errors import Error, RunWarning

if TYPE_CHECKING:
    from fedkeel.algorithms.adaptive import FedAdagrad, FedAdam, FedYogi
    from fedkeel.algorithms.admm import ADMM
    from fedkeel.algorithms.ditto import Ditto
    from fedkeel.algorithms.dual_averaging import DualAveraging
    from fedkeel.algorithms.extra_step import OGDA, Extragradient, Lippax
    from fedkeel.algorithms.fedavg import FedAvg, FedAvgM
    from fedkeel.algorithms.feddyn import FedDyn
    from fedkeel.algorithms.fednova import FedNova
    from fedkeel.algorithms.fedprox import FedProx
    from fedkeel.algorithms.fedsub import FedSub
    from fedkeel.algorithms.lightyear import Lightyear
    from fedkeel.algorithms.lippax_adaptive import LippaxAdaptive
    from fedkeel.algorithms.scaffold import Scaffold
    from fedkeel.algorithms.ssf import SSF
    from fedkeel.analysis.compare import compare
    from fedkeel.analysis.tune import tune
    from fedkeel.api import describe, fit, init, load, report, run, solve
    from fedkeel.core.algorithm import Algorithm, Reply, Traits
    from fedkeel.core.peer_algorithm import PeerAlgorithm
    from fedkeel.core.peers import Trust
    from fedkeel.core.state import State
    from fedkeel.reports.consult import doctor
    from fedkeel.runs.result import Result

__version__ = "0.1.0"

__all__ = [
    "ADMM",
    "OGDA",
    "SSF",
    "Algorithm",
    "Ditto",
    "DualAveraging",
    "Error",
    "Extragradient",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedDyn",
    "FedNova",
    "FedProx",
    "FedSub",
    "FedYogi",
    "Lightyear",
    "Lippax",
    "LippaxAdaptive",
    "PeerAlgorithm",
    "Reply",
    "Result",
    "RunWarning",
    "Scaffold",
    "State",
    "Traits",
    "Trust",
    "compare",
    "describe",
    "doctor",
    "fit",
    "init",
    "load",
    "report",
    "run",
    "solve",
    "tune",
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
    "algorithms.ditto": ("Ditto",),
    "algorithms.dual_averaging": ("DualAveraging",),
    "algorithms.extra_step": ("OGDA", "Extragradient", "Lippax"),
    "algorithms.lightyear": ("Lightyear",),
    "algorithms.lippax_adaptive": ("LippaxAdaptive",),
    "analysis.compare": ("compare",),
    "analysis.tune": ("tune",),
    "api": ("describe", "fit", "init", "load", "report", "run", "solve"),
    "core.algorithm": ("Algorithm", "Reply", "Traits"),
    "core.peer_algorithm": ("PeerAlgorithm",),
    "core.peers": ("Trust",),
    "core.state": ("State",),
    "reports.consult": ("doctor",),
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
