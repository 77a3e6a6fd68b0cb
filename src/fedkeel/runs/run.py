"""One run: a generator of rounds that evaluates, records and checkpoints as it goes."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkeel.config.engine import FlowerSettings
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import Given, parse
from fedkeel.config.tables import Tables
from fedkeel.core.ids import Numbered
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Model
from fedkeel.core.state import nest, unnest
from fedkeel.core.torch_settings import plain_modes, single_precision_by_default, without_compiling
from fedkeel.data.source import Source
from fedkeel.errors import RunFolderError
from fedkeel.factory.setup import Setup
from fedkeel.models.spec import OwnModel
from fedkeel.prediction.sample_outputs import sample_outputs
from fedkeel.privacy.shapes import check_shapes
from fedkeel.runs import advice, memory
from fedkeel.runs.journal import Journal
from fedkeel.runs.keeping import is_mostly_frozen, keep
from fedkeel.runs.launch import launch
from fedkeel.runs.result import Contents, Result
from fedkeel.runs.stopping import Patience
from fedkeel.runs.summary import Summariser
from fedkeel.server.server import Simulation
from fedkeel.storage.folder import RunFolder, experiment_text, strict
from fedkeel.storage.records import Records
from fedkeel.storage.update_products import Probes

Reach = Callable[[Experiment, RunFolder | None], AbstractContextManager[tuple[Setup, Simulation]]]


@contextmanager
def open_run(
    tables: Tables,
    out: Path | None,
    resume: bool,
    given: Given | None = None,
    rows: Source | None = None,
    reach: Reach | None = None,
) -> Iterator["Run"]:
    """Check everything, and only then touch the folder. It is locked until the block ends.

    Args:
        rows: Stands in for `[data]`, in control runs on rows that have been read already.
        reach: Launches a run whose clients are real sites. Without it such a run is refused.
    """
    if resume and out is None:
        raise RunFolderError("To resume, name the run's folder in out.")
    folder = None if out is None else RunFolder(out.expanduser().absolute())
    try:
        with ExitStack() as stack:
            stack.enter_context(plain_modes())
            # A module in double precision may count on that being the default, as its own training script would.
            if given is None or tables.values.get("dtype") != "float64":
                stack.enter_context(single_precision_by_default())
            earlier = None
            if folder is not None:
                folder.check_free(resume)
                if not folder.is_empty:
                    stack.enter_context(folder.locked())
                    earlier = folder.read_experiment()
            experiment = parse(tables, given, earlier)
            experiment = experiment if rows is None else replace(experiment, data=rows)
            if reach is not None and isinstance(experiment.engine, FlowerSettings):
                setup, simulation = stack.enter_context(reach(experiment, folder))
            else:
                setup, simulation = stack.enter_context(launch(experiment, folder.client_state if folder else None))
            # Loading the user's files may have brought the compiler in.
            stack.enter_context(without_compiling())
            if earlier is None:
                check_shapes(setup.read_off_rows)
            memory.check_run(setup.experiment, simulation, folder is not None)
            run = Run(setup, simulation, folder)
            if folder is not None:
                text = experiment_text(setup.experiment.table())
                if not (simulation.has_one_model or isinstance(setup.problem.ids, Numbered)):
                    folder.check_names(setup.problem.ids)
                if earlier is None:
                    stack.enter_context(folder.locked())
                    folder.check_free(resume=False)
                run.move_in(text, earlier)
            yield run
    except OSError as failure:
        where = failure.filename or (folder.path if folder else "a temporary file")
        kept = (
            " The last checkpoint is whole: put that right, then resume."
            if folder and folder.checkpoint.exists()
            else ""
        )
        raise RunFolderError(f"Cannot write {where}: {failure.strerror or failure}.{kept}") from failure


class Run:
    def __init__(self, setup: Setup, simulation: Simulation, folder: RunFolder | None) -> None:
        self.experiment, self.problem, self.remarks = setup.experiment, setup.problem, setup.remarks
        self._setup, self.simulation, self._folder = setup, simulation, folder
        self.status, self._divergence = "running", ""
        self.history: list[dict[str, Any]] = []
        self._records = Records(setup.problem, folder.records if folder else None)
        self.probes = Probes(setup.problem, folder.probes if folder else None)
        self._summariser = Summariser(setup, simulation)
        self._journal = Journal(folder, setup, simulation, self._records, self._summariser) if folder else None
        self._scored: tuple[int, dict[str, Any]] = (-1, {})
        self._patience = None
        if self.experiment.early_stopping is not None:
            self._patience = Patience(self.experiment.early_stopping)
            if self._patience.key not in self._scores():
                raise OptionError("early_stopping.metric", f"cannot be used: this run has no {self._patience.key}.")

    def move_in(self, experiment_text: str, earlier: dict[str, Any] | None) -> None:
        """Continue from the folder's checkpoint if it has one, or else write the first."""
        assert self._journal is not None
        if (saved := self._journal.restore(earlier)) is not None:
            state, notes, self.history = saved
            self.status, self._divergence = notes["status"], notes["divergence"]
            if self._patience is not None:
                self._patience.restore(unnest(state, "patience"), self.problem.device)
        self._journal.begin(experiment_text)
        self.probes.cut(self.simulation.round)
        if saved is None:
            self._checkpoint(self._journal, goes_on=True)
        else:
            self._journal.write_summary(self._scored[1])

    def rounds(self) -> Iterator[dict[str, Any]]:
        """Each round's metrics as it ends. Stop early if you like, and call `finish` in any case."""
        simulation, journal = self.simulation, self._journal
        while self.status == "running" and simulation.round < self.experiment.general.rounds and simulation.can_go_on:
            self.history.append(line := self._round())
            self._summariser.count(line)
            if journal is not None:
                journal.folder.append_metrics(line)
                if journal.timer.is_due(simulation.round, simulation.store.unwritten_bytes):
                    self._checkpoint(journal, goes_on=True)
            yield line

    def _round(self) -> dict[str, Any]:
        """The clients' updates are freed before scoring, and before the next round makes its own."""
        simulation, general, began = self.simulation, self.experiment.general, time.perf_counter()
        report = simulation.step()
        self._records.add(simulation.round, report.ledger)
        self.probes.add(simulation.round, report.ledger, report.uploads, simulation.engine.map)
        report.uploads.clear()
        line = {"round": simulation.round, "seconds": time.perf_counter() - began} | report.metrics
        if report.divergence is not None:
            self.status = "diverged"
            self._divergence = advice.on_divergence(self.experiment, simulation.round, report.divergence)
        elif report.converged:
            self.status = "converged"
        scheduled = simulation.round % (general.evaluate_every or 1) == 0
        if scheduled or self.status != "running" or simulation.round == general.rounds or not simulation.can_go_on:
            line |= self._scores()
        # Only scheduled evaluations count, so that a run extended later stops where an unbroken one would.
        if scheduled and self.status == "running" and self._patience is not None:
            model = simulation.model
            assert isinstance(model, Model)
            if self._patience.is_spent(strict(line), model, simulation.round):
                self.status = "early_stopped"
        return {key: strict(value) for key, value in line.items()}

    def _scores(self) -> dict[str, Any]:
        """Those of the model as it is now."""
        if self._scored[0] != self.simulation.round:
            self._scored = self.simulation.round, self.simulation.scores(self.simulation.model)
        return self._scored[1]

    def _checkpoint(self, journal: Journal, goes_on: bool) -> None:
        began = time.monotonic()
        state = nest(patience=self._patience.snapshot() if self._patience else {})
        journal.checkpoint(state, {"status": self.status, "divergence": self._divergence})
        if goes_on:
            journal.write_model()
            journal.write_summary(self._scored[1])
        journal.timer.saved(began)

    def finish(self) -> Result:
        simulation, patience = self.simulation, self._patience
        status = self.status
        if status == "running":
            unfinished = "interrupted" if simulation.can_go_on else "budget_spent"
            status = "finished" if simulation.round == self.experiment.general.rounds else unfinished
        if self._journal is not None:
            self._checkpoint(self._journal, goes_on=False)
        model, model_round, final = simulation.model, simulation.round, self._scores()
        if patience is not None and patience.best is not None and not patience.improves(strict(final)):
            model, model_round = patience.best, patience.best_round
            final = simulation.scores(model)
        notices = [self._divergence] if self._divergence else advice.on_finish(simulation, self.history)
        fetched, parting = simulation.engine.conclude(model)
        notices = [*notices, *advice.on_settings(self.experiment, simulation), *parting]
        notices += self._journal.notices if self._journal else []
        # Remarks on the data quote it, so under privacy they are given to the caller and kept out of the folder.
        withheld = self.remarks.warnings if simulation.budget else []
        notices += [] if withheld else self.remarks.warnings
        summary = self._summariser.summary(status, model_round, self._scored[1])
        summary = strict(summary | {"final": final, "warnings": notices})
        contents = keep(self._setup, simulation, model, fetched, self._records, self._folder)
        if self._folder is not None:
            summary |= self._sample_outputs(contents) if isinstance(model, Model) else {}
            self._folder.write_summary(summary)
        summary["warnings"] = [*notices, *withheld]
        return Result(summary, self.history, self._folder.path if self._folder else None, contents)

    def _sample_outputs(self, contents: Contents) -> dict[str, Any]:
        """For a global model from the user's file. Not under privacy, since what else it reads may come from rows."""
        spec, predictor = self.experiment.model, self._setup.predictor
        if not isinstance(spec, OwnModel) or predictor is None or self.simulation.budget:
            return {}
        # Assembling it would copy the frozen weights.
        if is_mostly_frozen(self.problem):
            return {}
        return {"sample_outputs": sample_outputs(lambda: contents.assemble(contents.weights(None)), predictor.shapes)}
