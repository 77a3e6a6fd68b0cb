"""One run: a generator of rounds that evaluates, records and checkpoints as it goes."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fedkeel.core.evaluation import Evaluation
from fedkeel.core.model import Models, Weights
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Problem, ProblemInfo
from fedkeel.core.state import nest, unnest
from fedkeel.core.transport import TransportClosed
from fedkeel.errors import ModelError
from fedkeel.factory.setup import Setup
from fedkeel.metrics.final.scores import FinalScores
from fedkeel.models.spec import OwnModel
from fedkeel.prediction.sample_outputs import sample_outputs
from fedkeel.runs import advice
from fedkeel.runs.checkpointing import Checkpointer
from fedkeel.runs.keeping import FinalModels, is_mostly_frozen
from fedkeel.runs.plug_ins import RunPlugIns
from fedkeel.runs.result import Result
from fedkeel.runs.stopping import EarlyStopper
from fedkeel.server.server import Server
from fedkeel.storage.client_table import client_table
from fedkeel.storage.records import Records
from fedkeel.storage.schema import strict
from fedkeel.storage.summary import RunSummary, loss_facts, prediction_facts
from fedkeel.storage.update_products import ProductRecorder
from fedkeel.storage.writer import RunWriter


class Run:
    """The loop around a server's rounds. With a `writer` it has a run folder, and `begin` must be called first."""

    def __init__(self, setup: Setup[ProblemInfo], server: Server, writer: RunWriter | None) -> None:
        self.setup = setup
        self.experiment = setup.experiment
        self.server = server
        self.writer = writer
        self.status = "running"
        self.history: list[dict[str, Any]] = []
        self.products = ProductRecorder(setup.problem.model.layout, writer.update_products if writer else None)
        self._records = Records(writer.records if writer else None)
        self._checkpointer = Checkpointer(writer, setup, server) if writer else None
        # After the checkpointer has hashed the user's files, so that those of callbacks may change.
        self._plug_ins = RunPlugIns(self.experiment, server)
        self._summary = RunSummary(self._facts())
        self._divergence = ""
        self._damage: list[str] = []
        self._model_round: int | None = None
        self._evaluated_round = -1
        self._evaluation = Evaluation()
        self._stopper = None
        self._best_models: Models | None = None
        if self.experiment.listed.metrics or self.experiment.listed.extra_tests:
            # Whatever is wrong with them shows before any training.
            self._scores()
        if self.experiment.early_stopping is not None:
            self._stopper = EarlyStopper(self.experiment.early_stopping)
            if self._stopper.key not in self._scores():
                raise OptionError("early_stopping.metric", f"cannot be used: this run has no {self._stopper.key}.")

    @property
    def problem(self) -> Problem:
        """For a run whose rows are in this process."""
        assert isinstance(self.setup.problem, Problem)
        return self.setup.problem

    @property
    def kept_models(self) -> Models:
        """After `finish`, those that it saved."""
        return self._best_models or self.server.models

    def _facts(self) -> dict[str, Any]:
        problem = self.setup.problem
        attack = self.experiment.attack
        attackers = self.server.attackers
        attacking = problem.clients.names(np.flatnonzero(attackers.members)) if attackers else []
        describes_data = self.setup.plan.allowed.data_statistics
        faults = self.setup.faults if describes_data else ()
        return {
            "algorithm": self.experiment.algorithm_name,
            "clients": len(problem.clients),
            "parameters": problem.model.layout.size,
            "kernel": problem.kernel,
            "device": str(problem.model.device),
            **prediction_facts(self.setup.predictor),
            "data_notes": self.setup.remarks.notes if describes_data else [],
            "faults": [{"cause": fault.cause, "evidence": fault.evidence} for fault in faults],
            "data_sha256": self._checkpointer.hashes.get("data") if self._checkpointer and describes_data else None,
            "attack": attack and {"name": attack.name, "clients": attacking},
            **loss_facts(self.experiment.model, problem),
        }

    def _summarise(self, status: str, model_round: int | None, **latest: Any) -> dict[str, Any]:
        for name, plugin in self.experiment.plugins.items():
            latest[name] = plugin.summary(self.setup, self.server, self._evaluation.scores)
        latest |= self.server.transport.facts()
        summary: dict[str, Any] = strict(self._summary.content(status, model_round, **latest))
        return summary

    def begin(self, experiment_text: str, earlier: dict[str, Any] | None) -> None:
        """Continue from the folder's checkpoint if it has one, or else write the first."""
        assert self._checkpointer is not None
        reader = self._checkpointer.reader
        writer = self._checkpointer.writer
        predictor = self.setup.predictor
        if reader.summary.exists():
            self._model_round = reader.read_summary().get("model_round")
        files_written = 0
        if (saved := self._checkpointer.restore(earlier)) is not None:
            state, notes = saved
            self.status = self._plug_ins.restore(unnest(state, "plug_ins"), notes.get("plug_ins", {}), notes["status"])
            self._divergence = notes["divergence"]
            files_written = notes.get("record_files", 0)
            self.history = reader.read_history(self.server.round) if self.server.round else []
            for line in self.history:
                self._summary.count(line)
            if self._stopper is not None:
                self._stopper.restore(unnest(state, "early_stopping"), self.setup.problem.model.device)

        done = self.server.round
        preprocessing = predictor.preprocessing if predictor else None
        self._summary.facts["code"] = writer.begin(experiment_text, self.experiment.code.sources, preprocessing, done)
        if self.setup.plan.allowed.data_statistics:
            writer.write_split(self.setup.loaded)
        self.products.cut(done)
        if (files_found := self._records.cut(done)) < files_written:
            self._damage.append(
                f"{files_written - files_found:,} of the {files_written:,} files in records/ are missing, so the "
                "records and the report lack those rounds. The model is not affected."
            )
        self._records.files = max(files_found, files_written)
        if saved is None:
            self._checkpoint(self._checkpointer, goes_on=True)
        else:
            writer.write_summary(self._summarise("running", self._model_round))

    def rounds(self) -> Iterator[dict[str, Any]]:
        """Each round's metrics as it ends. Stop early if you like, and call `finish` in any case."""
        server = self.server
        checkpointer = self._checkpointer
        while self.status == "running" and server.round < self.experiment.general.rounds and server.can_go_on:
            try:
                self.history.append(line := self._round())
            except TransportClosed:
                return
            self._summary.count(line)
            if checkpointer is not None:
                checkpointer.writer.append_metrics(line)
                if checkpointer.timer.is_due(server.round, server.transport.store.unwritten_bytes):
                    self._checkpoint(checkpointer, goes_on=True)
            yield line

    def _round(self) -> dict[str, Any]:
        """Run, record and perhaps score one round. Returns its line of `metrics.jsonl`."""
        server = self.server
        general = self.experiment.general
        began = time.perf_counter()
        result = server.step()
        self._records.add(result.log)
        # Between prototypes, or the moves of different clusters' models, an angle would accuse honest clients.
        if not (server.plan.traits.own_models and server.plan.algorithm.has_personalise):
            self.products.add(result.log, result.first_uploads, server.plan.model.device, server.transport.map)
        # Free the clients' updates before scoring takes its own memory.
        result.first_uploads.clear()
        line: dict[str, Any] = {"round": server.round, "seconds": time.perf_counter() - began} | result.metrics
        if result.divergence is not None:
            self.status = "diverged"
            self._divergence = advice.on_divergence(self.experiment, server.plan, server.round, result.divergence)
        elif result.converged:
            self.status = "converged"
        scheduled = server.round % (general.evaluate_every or 1) == 0
        if scheduled or self.status != "running" or server.round == general.rounds or not server.can_go_on:
            line |= self._scores()
        line = dict(strict(line))
        # Only scheduled evaluations count, so that a run extended later stops where an unbroken one would.
        is_watched = scheduled and self.status == "running"
        if is_watched and self._stopper is not None and self._stopper.should_stop(line, server.models, server.round):
            self.status = "early_stopped"
        if self._plug_ins.should_stop(line, self.status):
            self.status = "early_stopped"
        return line

    def _scores(self) -> dict[str, Any]:
        """Those of the model as it is now."""
        if self._evaluated_round != self.server.round:
            self._evaluation = self.server.evaluate(self.server.models)
            self._evaluated_round = self.server.round
        return self._evaluation.scores

    @cached_property
    def _is_mostly_frozen(self) -> bool:
        return is_mostly_frozen(self.setup.problem.model)

    def _checkpoint(self, checkpointer: Checkpointer, goes_on: bool) -> None:
        began = time.monotonic()
        self._records.flush()
        own_state, own_notes = self._plug_ins.snapshot()
        notes = {"status": self.status, "divergence": self._divergence, "record_files": self._records.files}
        more = nest(early_stopping=self._stopper.snapshot() if self._stopper else {}, plug_ins=own_state)
        checkpointer.save(more, notes | {"plug_ins": own_notes})
        if goes_on:
            # Clients' own models, and one that is mostly frozen, wait for the end.
            if self.setup.plan.has_one_model and not self._is_mostly_frozen:
                checkpointer.writer.write_model(self.setup.problem.model.weights(self.server.models.of(0)))
                self._model_round = self.server.round
            checkpointer.writer.write_summary(self._summarise("running", self._model_round))
        checkpointer.timer.saved(began)

    def write_clients(self, with_scores: bool) -> None:
        """The table of clients. The scores are for a run that has finished, whose last scoring was of its model."""
        if self.writer is not None and self.setup.plan.allowed.client_statistics:
            table = client_table(self.setup.problem, self._evaluation.by_client if with_scores else {})
            if table is not None:
                self.writer.write_clients(table)

    def _final_scores(self, models: Models) -> FinalScores:
        if self._divergence or not self.setup.plan.allowed.final_scores:
            return FinalScores()
        try:
            found = self.server.transport.final_scores(models) or FinalScores()
        except ModelError as failure:
            # The model is trained, and is worth more than these.
            return FinalScores(warnings=[f"There are no final scores, and no threshold. {failure}"])
        if not self.setup.plan.allowed.single_clients:
            found.scores.pop("by_site", None)
        # Sites' histograms give the AUROC of all their rows together, which their rounds' sums do not.
        is_whole = found.scores.get("auroc_binning_error") is not None and not found.warnings
        if is_whole and "test_f1" in self._evaluation.scores:
            self._evaluation.scores["test_auroc"] = found.scores["auroc"]
        return found

    def finish(self, with_final_scores: bool = True) -> Result:
        """A trial whose result is only its metrics can do without the final scores."""
        server = self.server
        stopper = self._stopper
        status = self.status
        if status == "running":
            unfinished = "interrupted" if server.can_go_on else "budget_spent"
            status = "finished" if server.round == self.experiment.general.rounds else unfinished
        if self._checkpointer is not None:
            self._checkpoint(self._checkpointer, goes_on=False)
        models = server.models
        model_round = server.round
        scores = self._scores()
        if stopper is not None and stopper.best is not None and not stopper.improves(strict(scores)):
            models = self._best_models = stopper.best
            model_round = stopper.best_round
            self._evaluation = server.evaluate(models)
            self._evaluated_round = -1

        warnings = [self._divergence] if self._divergence else advice.on_finish(server, self.history)
        scored = self._final_scores(models) if with_final_scores else FinalScores()
        predictor = self.setup.predictor
        if predictor is not None and scored.scoring is not None:
            predictor = replace(predictor, choices=scored.scoring.choices)
        fetched, of_the_transport = server.transport.finish(models)
        warnings += [
            *advice.on_settings(self.setup, server),
            *([] if self._divergence else advice.on_personalising(server, models, self._evaluation.scores)),
            *scored.warnings,
            *of_the_transport,
            *self._damage,
            *self._plug_ins.warnings(),
        ]
        # Remarks on the data quote it. Where that may not be recorded, only the caller gets them.
        with_remarks = [*warnings, *self.setup.remarks.warnings]
        recorded = with_remarks if self.setup.plan.allowed.data_statistics else warnings
        summary = self._summarise(status, model_round, final=self._evaluation.scores, warnings=recorded)
        summary |= prediction_facts(predictor) | ({"scores": scored.scores} if scored.scores else {})

        final = FinalModels(server, models, fetched)
        if (writer := self.writer) is None:
            folder = None
            contents = final.in_memory(self._records, predictor, self.experiment.table())
        else:
            folder = writer.path
            contents = final.in_folder(writer)
            summary |= self._sample_outputs(final.shared)
            writer.write_summary(summary)
        return Result(summary | {"warnings": with_remarks}, self.history, folder, contents)

    def _sample_outputs(self, weights: Weights | None) -> dict[str, Any]:
        """For a global model from the user's file. What else that reads may come from the rows."""
        is_own = isinstance(self.experiment.model, OwnModel)
        predictor = self.setup.predictor
        if not is_own or weights is None or predictor is None or not self.setup.plan.allowed.data_statistics:
            return {}
        # Assembling it would copy the frozen weights.
        if self._is_mostly_frozen:
            return {}
        return {"sample_outputs": sample_outputs(lambda: self.setup.problem.model.assemble(weights), predictor.shapes)}
