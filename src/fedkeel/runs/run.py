"""One run: a generator of rounds that evaluates, records and checkpoints as it goes."""

import hashlib
import inspect
import json
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

import fedkeel
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Model
from fedkeel.core.state import nest, unnest
from fedkeel.data.source import Source
from fedkeel.errors import RunFolderError
from fedkeel.rounds.simulation import Simulation
from fedkeel.runs import advice, checkpoint, disclosure
from fedkeel.runs.engine_settings import FlowerSettings
from fedkeel.runs.experiment import GIVEN, Experiment
from fedkeel.runs.folder import FORMAT, RunFolder, experiment_text, strict, write_whole
from fedkeel.runs.launch import launch
from fedkeel.runs.parse import Given, parse
from fedkeel.runs.probes import Probes
from fedkeel.runs.records import Records
from fedkeel.runs.result import Contents, Result, folder_contents
from fedkeel.runs.setup import Setup
from fedkeel.runs.stopping import Patience
from fedkeel.runs.tables import Tables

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
            run = Run(setup, simulation, folder)
            if folder is not None:
                text = experiment_text(setup.experiment.table())
                if not simulation.has_one_model:
                    folder.check_names(setup.problem.ids)
                if earlier is None:
                    stack.enter_context(folder.locked())
                    folder.check_free(resume=False)
                run.move_in(folder, text, earlier)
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
        self.experiment, self.problem, self._predictor = setup.experiment, setup.problem, setup.predictor
        self.remarks = setup.remarks
        self.simulation, self._folder = simulation, folder
        self.status, self._divergence = "running", ""
        self.history: list[dict[str, Any]] = []
        self._records = Records(setup.problem, folder.records if folder else None)
        self.probes = Probes(setup.problem, folder.probes if folder else None)
        self._timer = checkpoint.Timer(self.experiment.general.checkpoint_every)
        self._identity: dict[str, Any] = {}
        self._code: dict[str, str] = {}
        self._scored: tuple[int, dict[str, Any]] = (-1, {})
        self._patience = None
        if self.experiment.early_stopping is not None:
            self._patience = Patience(self.experiment.early_stopping)
            if not simulation.has_one_model:
                raise OptionError(
                    "early_stopping", "keeps the best global model, and this run has one for each client."
                )
            if self._patience.key not in self._scores():
                raise OptionError("early_stopping.metric", f"cannot be used: this run has no {self._patience.key}.")

    def move_in(self, folder: RunFolder, experiment_text: str, earlier: dict[str, Any] | None) -> None:
        """Continue from the folder's checkpoint if it has one, or else write the first."""
        hashes = self.problem.fingerprint() | {"device": self.problem.device.type}
        sources = self.experiment.code.sources
        hashes |= {f"file {path.name}": hashlib.sha256(source).hexdigest() for path, source in sources.items()}
        if self.experiment.algorithm_name.startswith(f"{GIVEN}:"):
            # A class that was typed at a prompt has no source to compare.
            with suppress(OSError, TypeError):
                source = inspect.getsource(type(self.experiment.algorithm))
                hashes["algorithm's code"] = hashlib.sha256(source.encode()).hexdigest()
        self._identity = checkpoint.identity(self.experiment.table(), hashes)
        # The summary is written after the first checkpoint. Without either, the run died before it began.
        if folder.summary.exists():
            folder.read_summary()
        if began := folder.summary.exists() or folder.checkpoint.exists():
            self._restore(folder)
        elif earlier is not None:
            checkpoint.check_same(
                checkpoint.identity(earlier, hashes), self._identity, folder.path, self.experiment.defaults()
            )
        write_whole(folder.experiment, experiment_text.encode())
        self._code = folder.keep_code(sources)
        if self._predictor is not None and self._predictor.preprocessing is not None:
            write_whole(folder.preprocessing, self._predictor.preprocessing.model_dump_json(indent=1).encode())
        folder.cut_history(self.simulation.round)
        self._records.cut(self.simulation.round)
        self.probes.cut(self.simulation.round)
        if began:
            folder.write_summary(self._summary("running"))
        else:
            self._save_progress(folder)

    def _restore(self, folder: RunFolder) -> None:
        state, notes = checkpoint.load(folder.checkpoint)
        checkpoint.check_same(notes["identity"], self._identity, folder.path, self.experiment.defaults())
        # Objects that were passed to `fit` have no text to compare, but they can be told by what they compute.
        if not np.allclose(notes["signature"], self.problem.signature, rtol=1e-3, atol=1e-6):
            raise RunFolderError(f"{folder.path} cannot be resumed: the model's forward pass or the loss has changed.")
        self.simulation.restore(unnest(state, "simulation"))
        if (done := self.simulation.round) > self.experiment.general.rounds:
            raise OptionError(
                "rounds", f"is {self.experiment.general.rounds}, but {folder.path} has already run {done}."
            )
        if self._patience is not None:
            self._patience.restore(unnest(state, "patience"), self.problem.device)
        self.history = folder.read_history(done) if done else []
        self.status, self._divergence = notes["status"], notes["divergence"]

    def rounds(self) -> Iterator[dict[str, Any]]:
        """Each round's metrics as it ends. Stop early if you like, and call `finish` in any case."""
        simulation, general = self.simulation, self.experiment.general
        while self.status == "running" and simulation.round < general.rounds and simulation.can_go_on:
            began = time.perf_counter()
            report = simulation.step()
            self._records.add(simulation.round, report.ledger)
            self.probes.add(simulation.round, report.ledger, report.uploads)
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
            self.history.append(strict(line))
            if self._folder is not None:
                self._folder.append_metrics(self.history[-1])
                if self._timer.is_due(simulation.round, simulation.store.unwritten_bytes):
                    self._save_progress(self._folder)
            yield self.history[-1]

    def _scores(self) -> dict[str, Any]:
        """Those of the model as it is now."""
        if self._scored[0] != self.simulation.round:
            self._scored = self.simulation.round, self.simulation.scores(self.simulation.model)
        return self._scored[1]

    def _checkpoint(self, folder: RunFolder) -> None:
        folder.checkpoint.parent.mkdir(exist_ok=True)
        folder.sync_metrics()
        self._records.flush()
        state = nest(
            simulation=self.simulation.snapshot(), patience=self._patience.snapshot() if self._patience else {}
        )
        notes = {"identity": self._identity, "status": self.status, "divergence": self._divergence}
        checkpoint.save(folder.checkpoint, state, notes | {"signature": self.problem.signature})
        self.simulation.store.snapshot_saved()

    def _save_progress(self, folder: RunFolder) -> None:
        began = time.monotonic()
        self._checkpoint(folder)
        if isinstance(model := self.simulation.model, Model):
            folder.write_model(self.problem.weights(model))
        folder.write_summary(self._summary("running"))
        self._timer.saved(began)

    def finish(self) -> Result:
        simulation, patience = self.simulation, self._patience
        status = self.status
        if status == "running":
            unfinished = "interrupted" if simulation.can_go_on else "budget_spent"
            status = "finished" if simulation.round == self.experiment.general.rounds else unfinished
        if self._folder is not None:
            self._checkpoint(self._folder)
        model, model_round, final = simulation.model, simulation.round, self._scores()
        if patience is not None and patience.best is not None and not patience.improves(strict(final)):
            model, model_round = patience.best, patience.best_round
            final = simulation.scores(model)
        notices = [self._divergence] if self._divergence else advice.on_finish(simulation, self.history)
        fetched, parting = simulation.engine.conclude(model)
        notices = [*notices, *advice.on_settings(self.experiment, simulation), *parting]
        # Remarks on the data quote it, so under privacy they are given to the caller and kept out of the folder.
        withheld = self.remarks.warnings if simulation.budget else []
        notices += [] if withheld else self.remarks.warnings
        summary = strict(self._summary(status) | {"final": final, "model_round": model_round, "warnings": notices})
        contents = self._keep(model, fetched)
        if self._folder is not None:
            self._folder.write_summary(summary)
        summary["warnings"] = [*notices, *withheld]
        return Result(summary, self.history, self._folder.path if self._folder else None, contents)

    def _keep(self, model: Model | Callable[[int], Model], fetched: dict[int, Model] | None) -> Contents:
        """`fetched` are the clients' own models, if those are not in the simulation's store."""
        problem, folder, predictor = self.problem, self._folder, self._predictor
        owners: dict[str | None, int] = {None: 0}
        if not isinstance(model, Model):
            included = np.flatnonzero(self.simulation.roster.included).tolist()
            owners = {problem.ids[i]: i for i in (included if fetched is None else fetched)}
            model = model if fetched is None else fetched.__getitem__
        weights = (
            (owner, problem.weights(model if isinstance(model, Model) else model(i))) for owner, i in owners.items()
        )
        adversary = problem.adversary(model) if isinstance(model, Model) else {}
        if folder is None:
            records, links = self._records.table(), self._records.links()
            named = [owner for owner in owners if owner is not None]
            held = dict(weights).__getitem__
            return Contents(
                named, held, problem.assembler(), lambda: records, lambda: predictor, lambda: adversary, lambda: links
            )
        if adversary:
            write_whole(folder.adversary, safetensors.torch.save(adversary))
        # A site that was away at the end would otherwise keep the model of an earlier ending.
        for stale in set(folder.clients_with_models()) - owners.keys():
            folder.model_path(stale).unlink()
        for owner, tensors in weights:
            folder.write_model(tensors, owner)
        return folder_contents(folder, problem.assembler())

    def _summary(self, status: str) -> dict[str, Any]:
        versions = {"fedkeel": fedkeel.__version__, "torch": str(torch.__version__), "numpy": np.__version__}
        private, attack, adversary = self.experiment.privacy, self.experiment.attack, self.simulation.adversary
        attackers = [*compress(self.problem.ids, adversary.members)] if adversary else []
        return {
            "format": FORMAT,
            "status": status,
            "rounds": self.simulation.round,
            "final": {},
            "model_round": self.simulation.round,
            "warnings": [],
            "algorithm": self.experiment.algorithm_name,
            "clients": len(self.problem.ids),
            "parameters": self.problem.layout.size,
            "kernel": self.problem.kernel,
            "device": str(self.problem.device),
            **{key: sum(line[key] for line in self.history) for key in ("seconds", "bytes_up", "bytes_down")},
            "shapes": self._predictor and json.loads(json.dumps(asdict(self._predictor.shapes))),
            "prediction": self._predictor and self._predictor.facts(),
            "data_notes": [] if private else self.remarks.notes,
            "data_sha256": None if private else self._identity.get("hashes", {}).get("data"),
            "privacy": private and disclosure.facts(self.experiment, self.simulation, self._scored[1]),
            "attack": attack and {"name": attack.name, "clients": attackers},
            "code": self._code,
            "versions": versions | {"python": platform.python_version()},
        }
