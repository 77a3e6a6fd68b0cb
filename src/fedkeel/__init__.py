"""Federated training on PyTorch that is fast, checked, and resumable."""

import ast as _ast
import importlib as _importlib
import sys as _sys
from pathlib import Path as _Path
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# The public names. Importing torch takes seconds, so these imports are read and not run, and each name's module is
# loaded when the name is first used.
if TYPE_CHECKING:
    from fedkeel.algorithms.adaptive import FedAdagrad as FedAdagrad
    from fedkeel.algorithms.adaptive import FedAdam as FedAdam
    from fedkeel.algorithms.adaptive import FedYogi as FedYogi
    from fedkeel.algorithms.admm import ADMM as ADMM
    from fedkeel.algorithms.diloco import DiLoCo as DiLoCo
    from fedkeel.algorithms.ditto import Ditto as Ditto
    from fedkeel.algorithms.dual_averaging import DualAveraging as DualAveraging
    from fedkeel.algorithms.extra_step import OGDA as OGDA
    from fedkeel.algorithms.extra_step import Extragradient as Extragradient
    from fedkeel.algorithms.extra_step import Lippax as Lippax
    from fedkeel.algorithms.fedavg import FedAvg as FedAvg
    from fedkeel.algorithms.fedavg import FedAvgM as FedAvgM
    from fedkeel.algorithms.fedbn import FedBN as FedBN
    from fedkeel.algorithms.fedbuff import FedBuff as FedBuff
    from fedkeel.algorithms.feddf import FedDF as FedDF
    from fedkeel.algorithms.feddyn import FedDyn as FedDyn
    from fedkeel.algorithms.fedlc import FedLC as FedLC
    from fedkeel.algorithms.fednova import FedNova as FedNova
    from fedkeel.algorithms.fedntd import FedNTD as FedNTD
    from fedkeel.algorithms.fedper import FedPer as FedPer
    from fedkeel.algorithms.fedproto import FedProto as FedProto
    from fedkeel.algorithms.fedprox import FedACG as FedACG
    from fedkeel.algorithms.fedprox import FedProx as FedProx
    from fedkeel.algorithms.fedrep import FedRep as FedRep
    from fedkeel.algorithms.fedsam import FedSAM as FedSAM
    from fedkeel.algorithms.fedsub import FedSub as FedSub
    from fedkeel.algorithms.gossip import Balance as Balance
    from fedkeel.algorithms.gossip import Gossip as Gossip
    from fedkeel.algorithms.gossip import SCClip as SCClip
    from fedkeel.algorithms.ifca import IFCA as IFCA
    from fedkeel.algorithms.lightyear import Lightyear as Lightyear
    from fedkeel.algorithms.lippax_adaptive import LippaxAdaptive as LippaxAdaptive
    from fedkeel.algorithms.moon import Moon as Moon
    from fedkeel.algorithms.scaffold import Scaffold as Scaffold
    from fedkeel.algorithms.ssf import SSF as SSF
    from fedkeel.api import describe as describe
    from fedkeel.api import fit as fit
    from fedkeel.api import init as init
    from fedkeel.api import load as load
    from fedkeel.api import report as report
    from fedkeel.api import run as run
    from fedkeel.api import solve as solve
    from fedkeel.comparing import benefit as benefit
    from fedkeel.comparing import compare as compare
    from fedkeel.core.algorithm import Algorithm as Algorithm
    from fedkeel.core.algorithm import Reply as Reply
    from fedkeel.core.peer_algorithm import PeerAlgorithm as PeerAlgorithm
    from fedkeel.core.peers import Trust as Trust
    from fedkeel.core.state import State as State
    from fedkeel.core.traits import Traits as Traits
    from fedkeel.data.population import Population as Population
    from fedkeel.errors import Error as Error
    from fedkeel.errors import RunWarning as RunWarning
    from fedkeel.reports.doctor import doctor as doctor
    from fedkeel.runs.result import Result as Result
    from fedkeel.studies.tune import tune as tune
else:
    _HOMES = {
        alias.name: node.module
        for node in _ast.walk(_ast.parse(_Path(__file__).read_bytes()))
        if isinstance(node, _ast.ImportFrom) and node.module.startswith("fedkeel.")
        for alias in node.names
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'fedkeel' has no attribute {name!r}")
        if _HOMES[name] not in _sys.modules:
            with _importlib.import_module("fedkeel.core.loading").loading():
                _importlib.import_module(_HOMES[name])
        return getattr(_importlib.import_module(_HOMES[name]), name)

    def __dir__():
        return [*__all__, "__version__"]
