"""The user's plug-ins over the course of a run: calling its callbacks, and checkpointing every instance's state."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fedkeel.config.experiment import Experiment
from fedkeel.core.own_code import PlugIn
from fedkeel.core.own_state import Unsavable
from fedkeel.core.state import State, nest, unnest
from fedkeel.errors import RunFolderError, blame
from fedkeel.runs.result import ModelsOnDemand
from fedkeel.server.server import Server

_REMEDY = "Keep its state in tensors, arrays, numbers and containers, or give it state_dict() and load_state_dict()."


class RunPlugIns:
    """Callbacks do not decide the model, so a resumed run may have others. One is known by its key and its code."""

    def __init__(self, experiment: Experiment, server: Server) -> None:
        self._server = server
        self._remote = experiment.engine.remote
        self._callbacks = list(experiment.listed.callbacks.values())
        for callback in self._callbacks:
            callback.asks_for()
        self._deciding = experiment.deciding_plug_ins
        others = [*experiment.listed.metrics.values(), *self._callbacks]
        self._names = {each: each.key for each in self._deciding}
        self._names |= {each: f"{each.key} {each.digest(with_values=False)[:16]}" for each in others}
        self._stopped_by: str | None = None
        self._unsaved: dict[str, str] = {}

    def should_stop(self, line: Mapping[str, Any], status: str) -> bool:
        """Every callback is called, even after one has asked to stop."""
        for callback in self._callbacks:
            answer = callback(copy.deepcopy(line), self._model(), occasion=(line["round"],))
            is_one_value = isinstance(answer, torch.Tensor | np.ndarray | np.generic) and answer.shape in ((), (1,))
            if (answer.item() if is_one_value else answer) is True and status == "running":
                self._stopped_by = self._names[callback]
        return self._stopped_by is not None

    def _model(self) -> Any:
        """A copy of the global model, or a mapping that makes each client's own when it is asked for."""
        server = self._server
        info = server.plan.model
        models = server.models
        if models.shared is not None:
            return info.assemble(info.weights(models.shared))
        if self._remote:
            return None
        place = {server.clients.ids[client]: client for client in np.flatnonzero(server.history.included).tolist()}
        return ModelsOnDemand(list(place), lambda client: info.assemble(info.weights(models.of(place[client]))))

    def snapshot(self) -> tuple[State, dict[str, Any]]:
        """Tensors and notes. State that cannot be saved does not end the run, but keeps it from being resumed."""
        states = {}
        self._unsaved = {}
        for plug_in, name in self._names.items():
            try:
                with blame(RunFolderError, f"Saving the state of {plug_in.key} failed", spare=Unsavable):
                    states[name] = plug_in.keeper.snapshot()
                    if plug_in in self._deciding:
                        plug_in.keeper.check_closure()
            except Unsavable as failure:
                self._unsaved[name] = str(failure)
        return nest(**states), {"unsaved": self._unsaved, "stopped_by": self._stopped_by}

    def restore(self, state: State, notes: Mapping[str, Any], status: str) -> str:
        """Returns the run's status. One that a callback stopped goes on only without that callback."""
        for plug_in, name in self._names.items():
            if reason := notes.get("unsaved", {}).get(name):
                raise RunFolderError(_not_resumable(plug_in, reason))
            with blame(RunFolderError, f"{plug_in} cannot be given its saved state"):
                plug_in.keeper.restore(unnest(state, name))
        if (stopped_by := notes.get("stopped_by")) is not None and stopped_by not in self._names.values():
            return "running"
        self._stopped_by = stopped_by
        return status

    def warnings(self) -> list[str]:
        return [_not_resumable(each, self._unsaved[each.key]) for each in self._deciding if each.key in self._unsaved]


def _not_resumable(plug_in: PlugIn, reason: str) -> str:
    return f"{plug_in} has state that a checkpoint cannot hold, so this run cannot be resumed: {reason}. {_REMEDY}"
