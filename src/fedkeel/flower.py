"""A Strategy for a Flower app that exists already. It needs the `flower` extra."""

import inspect
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, cast

from fedkeel.core.algorithm import Algorithm
from fedkeel.core.phrases import install_command
from fedkeel.errors import Error, ExperimentError, ModelError

try:
    from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord
    from flwr.serverapp import Grid
    from flwr.serverapp.strategy import FedAvg, Result
except ImportError:
    raise Error(f"fedkeel.flower needs an extra: {install_command('flower')}") from None

from fedkeel.server.server import OVERFLOW, RoundResult
from fedkeel.transports.flower import replies as reading
from fedkeel.transports.flower import wrappers
from fedkeel.transports.flower.arrays import ArrayLayout, Arrays
from fedkeel.transports.flower.experiment import experiment_for, recorded
from fedkeel.transports.flower.grid import OneByOneGrid
from fedkeel.transports.flower.recorder import AppRecorder, recording
from fedkeel.transports.flower.replies import BadReply, NodeReply
from fedkeel.transports.flower.transport import AppServer, Trained

__all__ = ["Strategy"]

_log = logging.getLogger("flwr")
_FLOWERS_OWN = tuple(inspect.signature(FedAvg).parameters)
_MOST_ROUNDS = 10**9


class Strategy(FedAvg):
    """Flower's FedAvg with a server optimiser, a robust rule, checks on every reply, and a run folder.

    Args:
        algorithm: `fedavg`, `fedavgm`, `fedadam`, `fedyogi` or `fedadagrad`, or such as `fedkeel.FedAdam(lr=0.01)`.
        out: A new run folder to write, for `fedkeel report` and `fedkeel doctor`.
        buffers: Patterns for the names of arrays to average and never step, beside PyTorch's BatchNorm statistics.
        settings: The arguments of Flower's FedAvg, and keys of an experiment as `fedkeel.fit` takes them: `server_*`,
            `aggregator`, `aggregator_*`, `updates_clip`, `updates_normalize`, `clients_weighting`, `clients_exclude`,
            `seed` and `horizon`.
    """

    def __init__(
        self,
        algorithm: Algorithm | str = "fedavg",
        *,
        out: str | PathLike[str] | None = None,
        buffers: str | Sequence[str] = (),
        **settings: Any,
    ) -> None:
        super().__init__(**{key: settings.pop(key) for key in _FLOWERS_OWN if key in settings})
        self._algorithm = algorithm
        self._settings = settings
        self._experiment = experiment_for(algorithm, _MOST_ROUNDS, settings, _FLOWERS_OWN)
        self._out = None if out is None else Path(out).expanduser().absolute()
        self._buffers = [buffers] if isinstance(buffers, str) else list(buffers)
        self._server: AppServer | None = None
        self._recorder: AppRecorder | None = None
        self._asked: list[str] = []
        self._questions: list[Metadata] = []

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        experiment = experiment_for(self._algorithm, num_rounds, self._settings, _FLOWERS_OWN)
        initial = reading.as_numpy(initial_arrays)
        self._server = AppServer(experiment, ArrayLayout(initial, self._buffers), initial)

        def evaluate(round: int, arrays: ArrayRecord) -> MetricRecord | None:
            return self._scored(evaluate_fn(round, arrays) if evaluate_fn else None)

        with ExitStack() as stack:
            if self._out is not None:
                tables = recorded(experiment, (train_config or ConfigRecord()).get("lr"))
                self._recorder = stack.enter_context(recording(self._out, self._server, tables, initial))
                stack.callback(setattr, self, "_recorder", None)
            configs = train_config, evaluate_config
            grid = cast(Grid, OneByOneGrid(grid))
            return super().start(grid, initial_arrays, num_rounds, timeout, *configs, evaluate_fn and evaluate)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = reading.as_numpy(arrays)
        self._sent_bytes = reading.size_of(arrays)
        self._wrapper()
        self._server = self._server or self._server_without_start(self._sent)
        if misfit := self._server.form.misfit(self._sent):
            raise ModelError(f"The model of round {server_round} is not of the first one's form: {misfit}.")
        if self._recorder is not None:
            self._recorder.end_round()
        messages = self._addressed(super().configure_train(server_round, arrays, config, grid))
        self._began = time.perf_counter()
        self._lr = lr if isinstance(lr := config.get("lr"), float) else math.nan
        return messages

    def _wrapper(self) -> wrappers.Unwrapped:
        """It raises if one of Flower's wrappers is calling, and that one's guarantee would not hold."""
        return wrappers.calling_wrapper(self._experiment, self._settings.get("clients_weighting"), self._sent)

    def _server_without_start(self, initial: Arrays) -> AppServer:
        """Flower's wrappers call the steps of a round from a loop of their own."""
        if self._out is not None:
            raise ExperimentError("out needs this Strategy's own start(), which tells it when the run is over.")
        if self._experiment.server.schedule == "cosine" and self._settings.get("horizon") is None:
            raise ExperimentError("Outside this Strategy's own start(), a cosine schedule needs a horizon.")
        return AppServer(self._experiment, ArrayLayout(initial, self._buffers), initial)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._addressed(super().configure_evaluate(server_round, arrays, config, grid))

    def _addressed(self, messages: Iterable[Message]) -> list[Message]:
        excluded = {str(node) for node in self._experiment.clients.exclude}
        messages = [message for message in messages if str(message.metadata.dst_node_id) not in excluded]
        # In a fixed order, so that sums do not depend on who was sampled or answered first.
        self._asked = sorted(str(message.metadata.dst_node_id) for message in messages)
        # Flower writes each message's id here when it sends it.
        self._questions = [message.metadata for message in messages]
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if (server := self._server) is None:
            raise Error("aggregate_train needs the arrays that configure_train sent, so call that first.")
        wrapper = self._wrapper()
        answers, faults = self._answers(server_round, replies)

        trained = {}
        for node, answer in answers.items():
            try:
                arrays, examples = wrapper.reply(reading.read_arrays(answer, server.form), answer.examples)
            except BadReply as fault:
                faults[node] = self._set_aside(server_round, node, fault)
                continue
            trained[node] = Trained(server.form.model(arrays), examples, reading.train_loss_in(answer.metrics))

        step = server.step(server_round, self._sent, self._asked, trained, faults)
        log = step.result.log
        result = step.arrays
        log.work.lr[:] = self._lr
        for node in log.names(log.non_finite):
            self._set_aside(server_round, node, BadReply("non-finite", "its arrays hold NaN, or are too large"))
        if result is None and self._asked:
            cause = OVERFLOW if step.overflowed else "too few replies were valid"
            _log.warning("Round %d leaves the model as it was: %s.", server_round, cause)
        trusted = {node: answers[node] for node in log.names(log.accepted & ~log.filtered)}
        metrics = self._averaged(server_round, trusted, self.train_metrics_aggr_fn)
        if self._recorder is not None:
            self._recorder.add(step, self._line(step.result, answers, metrics))
        if (result := wrapper.result(result, int(log.accepted.sum()), len(self._asked))) is None:
            return None, metrics
        return ArrayRecord({name: Array(array) for name, array in result.items()}), metrics

    def _line(
        self, result: RoundResult, answers: Mapping[str, NodeReply], metrics: MetricRecord | None
    ) -> dict[str, Any]:
        """The server's metrics, with the bytes that Flower carried and the loss that the app reported."""
        received = [record for answer in answers.values() for record in answer.content.array_records.values()]
        line = {"round": result.log.round, "seconds": time.perf_counter() - self._began}
        line |= {key: value for key, value in result.metrics.items() if key not in ("operator_calls", "set_aside")}
        line |= {"bytes_up": sum(map(reading.size_of, received)), "bytes_down": self._sent_bytes * len(self._asked)}
        loss = reading.train_loss_in(metrics or {})
        return line if loss is None else line | {"train_loss": loss}

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        answers, _ = self._answers(server_round, replies)
        return self._scored(self._averaged(server_round, answers, self.evaluate_metrics_aggr_fn))

    def _answers(self, round: int, replies: Iterable[Message]) -> tuple[dict[str, NodeReply], dict[str, str]]:
        """By node: those that can be read, and for the others why not."""
        (first, strays), answers, faults = reading.first_replies(replies, self._questions), {}, {}
        for node, stray in strays:
            self._set_aside(round, node, stray)
        for node in self._asked:
            try:
                answers[node] = reading.read_answer(first.get(node), self.weighted_by_key)
            except BadReply as fault:
                faults[node] = self._set_aside(round, node, fault)
        return answers, faults

    def _averaged(
        self, round: int, answers: Mapping[str, NodeReply], average: Callable[[list[Any], str], MetricRecord]
    ) -> MetricRecord | None:
        usual = reading.with_usual_metrics(answers)
        for node in sorted(answers.keys() - usual.keys()):
            self._set_aside(round, node, BadReply("metrics only", "they are not finite, or unlike the others'"))
        return average([answer.content for answer in usual.values()], self.weighted_by_key) if usual else None

    def _set_aside(self, round: int, node: str, fault: BadReply) -> str:
        _log.warning("Round %d sets aside the reply of node %s (%s): %s.", round, node, fault.reason, fault.detail)
        if self._recorder is not None:
            self._recorder.faults.setdefault(fault.reason, Counter())[node] += 1
        return fault.reason

    def _scored(self, metrics: MetricRecord | None) -> MetricRecord | None:
        if self._recorder is not None and metrics is not None:
            self._recorder.score(reading.scores_in(metrics))
        return metrics
