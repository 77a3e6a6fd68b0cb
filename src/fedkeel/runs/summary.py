"""The content of `summary.json`."""

import json
import platform
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

import fedkeel
from fedkeel.factory.setup import Setup
from fedkeel.privacy import coverage
from fedkeel.server.server import Simulation
from fedkeel.storage.folder import FORMAT


class Summariser:
    """It keeps running totals, so that a checkpoint late in a run costs what an early one does.

    Attributes:
        code: Where the folder has its copy of each of the user's files.
        data_hash: Known only to a run with a folder.
    """

    def __init__(self, setup: Setup, simulation: Simulation) -> None:
        self._setup, self._simulation = setup, simulation
        self._totals: dict[str, float] = dict.fromkeys(("seconds", "bytes_up", "bytes_down"), 0)
        self.code: dict[str, str] = {}
        self.data_hash: str | None = None

    def count(self, line: dict[str, Any]) -> None:
        for key in self._totals:
            self._totals[key] += line[key]

    def summary(self, status: str, model_round: int | None, latest_scores: dict[str, Any]) -> dict[str, Any]:
        setup, simulation = self._setup, self._simulation
        experiment, problem, predictor = setup.experiment, setup.problem, setup.predictor
        private, attack, adversary = experiment.privacy, experiment.attack, simulation.adversary
        attackers = [problem.ids[int(client)] for client in np.flatnonzero(adversary.members)] if adversary else []
        versions = {"fedkeel": fedkeel.__version__, "torch": str(torch.__version__), "numpy": np.__version__}
        return {
            "format": FORMAT,
            "status": status,
            "rounds": simulation.round,
            "final": {},
            "model_round": model_round,
            "warnings": [],
            "algorithm": experiment.algorithm_name,
            "clients": len(problem.ids),
            "parameters": problem.layout.size,
            "kernel": problem.kernel,
            "device": str(problem.device),
            **self._totals,
            "shapes": predictor and json.loads(json.dumps(asdict(predictor.shapes))),
            "prediction": predictor and predictor.facts(),
            "data_notes": [] if private else setup.remarks.notes,
            "data_sha256": None if private else self.data_hash,
            "privacy": private and coverage.facts(experiment, simulation, latest_scores, setup.read_off_rows),
            "attack": attack and {"name": attack.name, "clients": attackers},
            "code": self.code,
            "versions": versions | {"python": platform.python_version()},
        }
