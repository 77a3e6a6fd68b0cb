"""What the user should know about how their model is trained and scored."""

from torch import Tensor

from fedkeel.config.experiment import Experiment
from fedkeel.core import streams
from fedkeel.core.phrases import some
from fedkeel.core.problem import Problem
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.tables.format import ColumnKeys
from fedkeel.factory.target_remarks import warning_on_target
from fedkeel.kernels.trial_runs import unsaved_buffer
from fedkeel.metrics.peer_evaluation import warnings_on_judges
from fedkeel.problems import fitting
from fedkeel.problems.supervised import Supervised
from fedkeel.tasks.losses import RowLoss
from fedkeel.tasks.outputs import are_zeros_and_ones
from fedkeel.tasks.skipped_targets import SkippedLabels


def _sample(problem: Supervised) -> tuple[Tensor, Tensor]:
    return problem.train.examples.take(fitting.sample_rows(problem.train))


def _remark_on_unsaved_buffers(problem: Supervised, remarks: Remarks) -> None:
    if (
        problem.model.initial.buffers
        and (name := unsaved_buffer(problem.network.template, _sample(problem)[0])) is not None
    ):
        remarks.warnings.append(
            f"Training changes the buffer {name}, and the outputs depend on it, but it is not saved. So the saved "
            "model will not score as the run reports. Register it without persistent=False."
        )


def _remark_on_skipped_classes(problem: Supervised, remarks: Remarks) -> None:
    """A label that has an output and that the loss ignores may be padding, or a real class with a weight of 0."""
    loss = problem.network.loss
    outputs = problem.outputs
    shape = problem.output_shape
    if isinstance(loss, RowLoss) or outputs.kind != "classes" or shape is None or len(problem.given_data.splits) == 1:
        return
    if (y := _sample(problem)[1]).dim() > len(shape):
        return
    with streams.global_streams(streams.key(0, "skipped labels")):
        skipped = SkippedLabels(loss, outputs).among(problem.model.initial.x.new_zeros(len(y), *shape), y)
    if classes := [label for label in skipped if 0 <= label < shape[-1 if outputs.classes_last else 0]]:
        # In masks, 0 is usually the background, on which false positives should count.
        (remarks.warnings if y.dim() > 2 and 0 in classes else remarks.notes).append(
            f"The loss takes no account of the label {some(map(str, classes))}, so the scores leave out whatever has "
            "it, and wrong predictions there do not count. To have them count, give it a small weight."
        )


def _remark_on_judges(experiment: Experiment, problem: Problem, remarks: Remarks) -> None:
    ids = problem.clients.ids
    judges = zip(ids, problem.trainer.judging_rows(), experiment.clients.included(ids), strict=True)
    remarks.warnings += warnings_on_judges({client: rows for client, rows, takes_part in judges if takes_part})


def _is_the_users(problem: Supervised, attribute: str) -> bool:
    """Hugging Face's models note in their attributes what they worked out at their first call."""
    owner = dict(problem.network.template.named_modules()).get(attribute.rpartition(".")[0])
    return not type(owner).__module__.startswith("transformers.")


def remark_on(experiment: Experiment, problem: Problem, remarks: Remarks) -> None:
    """What the user could not tell from the result. `experiment` is as they gave it."""
    if modules := sorted(experiment.code.already_imported):
        # Where notes are not recorded, it is a warning, which at least reaches the caller.
        (remarks.notes if experiment.round_settings.allowed.data_statistics else remarks.warnings).append(
            f"Your program had already imported {some(modules)}, so the run uses what it has in memory. A run folder "
            "keeps the files as they are on disk, without changes made in memory."
        )
    if (shared_state := problem.model.trial.shared_state) is not None:
        remarks.warnings.append(
            f"Training reads and changes {shared_state}, which is outside the model. So it passes from one "
            "client to the next, counts trial steps too, and is not saved for a resume. Keep it in a buffer."
        )
    if (inner := problem.supervised) is None:
        return
    if experiment.engine.kernel == "graph" and inner.kernel.name != "graph":
        remarks.warnings.append(f'In spite of engine.kernel = "graph", the kernel is {inner.kernel_choice}.')
    federation = inner.given_data
    spec = experiment.model
    assert spec is not None
    # PyTorch's own layers keep only what they compute again at each step.
    behaviour = inner.network.trial.behaviour
    if behaviour.own_code and (attribute := behaviour.attribute) is not None and _is_the_users(inner, attribute):
        remarks.notes.append(
            f"The model changes its attribute {attribute}, which starts afresh whenever a client starts to train. "
            "To keep it between rounds, register it as a buffer."
        )
    if inner.outputs.kind == "other" and spec.outputs is None and len(federation.splits) > 1:
        examples = federation.train.examples
        advice = " See model.outputs." if examples.has_targets and not examples.keywords else ""
        remarks.notes.append(f"Only the loss is scored, since it does not show what the outputs are.{advice}")
    if inner.outputs.unused and federation.preprocessing is None:
        remarks.warnings.append(
            f"No row has the label {some(map(str, inner.outputs.unused))}. Labels count from 0, so the model has an "
            "output for each all the same, which scores and predictions leave out."
        )
    _remark_on_unsaved_buffers(inner, remarks)
    _remark_on_skipped_classes(inner, remarks)
    if experiment.algorithm.traits().examines is not None:
        _remark_on_judges(experiment, problem, remarks)
    if inner.is_cast_up:
        remarks.notes.append("The frozen weights were cast up from half precision to the run's dtype.")
    if inner.rounded:
        remarks.warnings.append(
            f"The run is in float32, and rounding what was given in float64 ({some(inner.rounded)}) changes the "
            'outputs or the loss. Set dtype = "float64", or subtract an offset from large values such as timestamps.'
        )
    if isinstance(keys := experiment.data, ColumnKeys) and (fitted := federation.preprocessing) is not None:
        remarks.warnings += filter(None, [warning_on_target(keys, fitted, inner)])
    y = federation.train.examples.y
    is_guess = spec.loss is None and spec.outputs is None and federation.preprocessing is None
    if is_guess and y.is_floating_point() and y[0].numel() > 1 and are_zeros_and_ones(y) and y.any():
        remarks.warnings.append(
            "The targets are all 0 or 1, but they are floats, so they are trained and scored as quantities. For "
            'several labels a row set the loss to "bce", for one-hot labels to "cross_entropy", or else to "mse".'
        )
    for name, split in federation.splits.items():
        if name != "train" and split.examples.varies(split.rows):
            remarks.warnings.append(
                f"The {name} rows come from a Dataset that changes them at random, so they are scored with that "
                "augmentation. For true scores, give a test set without it."
            )
