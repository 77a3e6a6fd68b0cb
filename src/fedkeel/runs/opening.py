"""Opening a run: from its tables to a server with a transport to its clients, and a locked folder."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from fedkeel.config.engine import Connection
from fedkeel.config.experiment import Experiment
from fedkeel.config.parse import Given, parse
from fedkeel.config.tables import Tables
from fedkeel.core.atomic_files import write_tensors
from fedkeel.core.ids import Numbered
from fedkeel.core.torch_settings import plain_modes, single_precision_by_default, without_compiling
from fedkeel.data.source import Source
from fedkeel.errors import RunFolderError
from fedkeel.factory.public_rows import public_rows
from fedkeel.factory.warm_start import warnings_on
from fedkeel.models.spec import ModelSpec
from fedkeel.models.starting_weights import StartingWeights
from fedkeel.runs import memory
from fedkeel.runs.run import Run
from fedkeel.server.server import Server
from fedkeel.storage.reader import RunReader
from fedkeel.storage.writer import RunWriter, experiment_text

Connect = Callable[[Experiment, RunWriter | None], AbstractContextManager[Connection]]


def _as_begun(start: StartingWeights, writer: RunWriter) -> StartingWeights:
    """For a run that is resumed. The folder's copy stands in for a source that has gone."""
    kept = StartingWeights(writer.start, writer.path)
    if not start.path.exists():
        return kept
    if start.digest != kept.digest:
        raise RunFolderError(
            f"{writer.path} cannot be resumed: model.weights, {start.path}, has other weights than the run began "
            f"with. To go on from those, set model.weights to {writer.start}."
        )
    return StartingWeights(start.path, writer.path)


@contextmanager
def open_run(
    tables: Tables,
    out: Path | None,
    resume: bool,
    given: Given | None = None,
    rows: Source | None = None,
    may_be_remote: bool = False,
    model: ModelSpec | None = None,
    connect: Connect | None = None,
) -> Iterator[Run]:
    """Check everything, and only then touch the folder. It is locked until the block ends.

    Args:
        rows: Stands in for `[data]`, in control runs on rows that have been read already.
        may_be_remote: Without it, a run whose clients are real sites is refused.
        model: Stands in for `[model]` and its starting weights, in control runs with a repaired model.
        connect: Stands in for the engine's, in a site's dry run and for real devices.
    """
    if resume and out is None:
        raise RunFolderError("To resume, name the run's folder in out.")
    writer = None if out is None else RunWriter(out.expanduser().absolute())
    try:
        with ExitStack() as stack:
            stack.enter_context(plain_modes())
            # A module in double precision may count on that being the default, as its own training script would.
            if given is None or tables.values.get("dtype") != "float64":
                stack.enter_context(single_precision_by_default())
            earlier = None
            if writer is not None:
                writer.check_free(resume)
                if not writer.is_empty:
                    stack.enter_context(writer.locked())
                    earlier = RunReader(writer.path).read_experiment()
            experiment = parse(tables, given, earlier)
            experiment = experiment if rows is None else replace(experiment, data=rows)
            experiment = experiment if model is None else replace(experiment, model=model, start=None)
            if writer is not None and experiment.start is not None and writer.start.exists():
                experiment = replace(experiment, start=_as_begun(experiment.start, writer))
            if writer is not None and earlier is not None:
                experiment = replace(experiment, resumed_from=writer.path)
            if not may_be_remote:
                experiment.engine.require_rows_here()
            experiment.start_plug_ins()
            setup, transport = stack.enter_context((connect or experiment.engine.connect)(experiment, writer))
            fitted, warned = setup.predictor.preprocessing if setup.predictor else None, setup.remarks.warnings
            warned += [warning for warning in warnings_on(experiment.start, fitted) if warning not in warned]
            server = Server(setup.problem.clients, setup.plan, experiment.round_settings, transport, public_rows(setup))
            setup.remarks.notes.extend(server.scheduler.remarks.notes)
            warned += server.scheduler.remarks.warnings
            transport.start(server)
            # Loading the user's files may have brought the compiler in.
            stack.enter_context(without_compiling())
            for plugin in experiment.plugins.values() if earlier is None else ():
                plugin.check_new_run(setup)
            memory.check_run(setup, server, writer is not None)
            run = Run(setup, server, writer)
            if writer is not None:
                text = experiment_text(setup.experiment.table())
                if not (setup.plan.has_one_model or isinstance(server.clients.ids, Numbered)):
                    writer.check_names(server.clients.ids)
                if earlier is None:
                    stack.enter_context(writer.locked())
                    writer.check_free(resume=False)
                run.begin(text, earlier)
                if experiment.start is not None and not writer.start.exists():
                    write_tensors(writer.start, experiment.start.tensors)
            yield run
    except OSError as failure:
        where = failure.filename or (writer.path if writer else "a temporary file")
        is_resumable = writer is not None and writer.checkpoint.exists()
        kept = " The last checkpoint is whole: put that right, then resume." if is_resumable else ""
        raise RunFolderError(f"Cannot write {where}: {failure.strerror or failure}.{kept}") from failure
