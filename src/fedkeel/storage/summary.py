"""The content of `summary.json`."""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

import fedkeel
from fedkeel.config import catalogue
from fedkeel.core.plugin import Description
from fedkeel.core.problem import ProblemInfo
from fedkeel.models.spec import ModelSpec
from fedkeel.prediction.predictor import Predictor
from fedkeel.storage.schema import FORMAT
from fedkeel.tasks.losses import LOSSES


def prediction_facts(predictor: Predictor | None) -> dict[str, Any]:
    """What `saved_predictor` reads."""
    if predictor is None:
        return {"shapes": None, "prediction": None}
    shapes = {
        key: list(value) if isinstance(value, tuple) else value for key, value in asdict(predictor.shapes).items()
    }
    return {"shapes": shapes, "prediction": predictor.facts()}


def loss_facts(model: ModelSpec | None, problem: ProblemInfo) -> dict[str, str]:
    """If the user's own loss, such as PyTorch's `CrossEntropyLoss`, is trained as a built-in one: that one's name."""
    if model is None or problem.supervised is None or model.loss in LOSSES:
        return {}
    name = problem.supervised.network.loss.name
    return {"loss": name} if name in LOSSES else {}


def describe_plugins(settings: Mapping[str, Any], summary: Mapping[str, Any]) -> Description:
    """All those of a run together, from its dotted settings and its summary."""
    whole: dict[str, Any] = {}
    for name, plugin in catalogue.all_plugins().items():
        if summary.get(name) or any(key.startswith(f"{name}.") for key in settings):
            for key, part in vars(plugin.describe(settings, summary.get(name) or {})).items():
                if part and key in whole:
                    part = {**whole[key], **part} if isinstance(part, Mapping) else whole[key] + part
                whole |= {key: part} if part else {}
    return Description(**whole)


class RunSummary:
    """It keeps running totals, so that a checkpoint late in a run costs what an early one does.

    Args:
        libraries: Those whose versions to give, besides the usual ones.

    Attributes:
        facts: What stays the same throughout the run.
    """

    def __init__(self, facts: Mapping[str, Any], libraries: tuple[str, ...] = ()) -> None:
        versions = {"fedkeel": fedkeel.__version__, "torch": str(torch.__version__), "numpy": np.__version__}
        versions |= {name: version(name) for name in libraries} | {"python": platform.python_version()}
        unknown = prediction_facts(None) | dict.fromkeys(("data_sha256", *catalogue.plugins(), "attack"))
        self.facts = {**facts, **unknown, "code": {}, "versions": versions} | dict(facts)
        self._totals: dict[str, float] = dict.fromkeys(("seconds", "bytes_up", "bytes_down"), 0)
        self._rounds = 0

    def count(self, line: Mapping[str, Any]) -> None:
        """Add one round's metrics."""
        self._rounds = line["round"]
        for key in self._totals:
            self._totals[key] += line[key]
        if "clock" in line:
            self.facts["clock"] = line["clock"]

    def content(self, status: str, model_round: int | None, **latest: Any) -> dict[str, Any]:
        progress = {"format": FORMAT, "status": status, "rounds": self._rounds, "final": {}, "model_round": model_round}
        return progress | {"warnings": []} | self._totals | self.facts | latest
