"""What `[model]` becomes once the rows are known: a module, a loss and a predictor."""

from contextlib import nullcontext
from dataclasses import replace

import torch

from fedkeel.config.experiment import Experiment
from fedkeel.core import streams, trees
from fedkeel.core.options import IgnoredOption, incompatible
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Federation
from fedkeel.data.source import Loaded
from fedkeel.data.sources.arrays import Arrays
from fedkeel.data.sources.own import OwnRows
from fedkeel.errors import ModelError, blame
from fedkeel.factory import memory
from fedkeel.factory.warm_start import started
from fedkeel.kernels.copies import cast, copy_module
from fedkeel.models.spec import BuiltIn, GivenModel, ModelSpec, Shapes
from fedkeel.prediction.predictor import Predictor
from fedkeel.problems import fitting
from fedkeel.problems.supervised import Supervised
from fedkeel.tasks.losses import LOSSES, Loss, RowLoss, as_loss
from fedkeel.tasks.outputs import Outputs, are_zeros_and_ones
from fedkeel.tasks.own_loss import OwnLoss


def module_for(experiment: Experiment, spec: ModelSpec, shapes: Shapes, like: torch.Tensor) -> torch.nn.Module:
    """A built-in model's size is known before it takes any memory."""
    if isinstance(spec, BuiltIn):
        with torch.device("meta"):
            outline = spec.build(shapes, experiment.code)
        memory.check_model(experiment, outline, like)
    module = spec.seeded(shapes, experiment.code, experiment.general.seed)
    memory.check_model(experiment, module, like)
    return module


def predictor_for(experiment: Experiment, problem: Supervised, shapes: Shapes) -> Predictor:
    federation = problem.given_data
    outputs = problem.outputs
    may_use_rows = problem.training.may_use_rows
    examples = federation.train.examples
    fitted = federation.preprocessing
    if not examples.is_plain:
        return Predictor(Shapes((), (1,)), Outputs(), structured=True)
    if fitted is not None and not (fitted.labels or fitted.label_columns):
        outputs = Outputs("quantities")
    if outputs.kind == "binary":
        shapes = replace(shapes, outputs=tuple(examples.y.shape[1:]) or (1,))
    is_own = not isinstance(problem.network.loss, RowLoss)
    if is_own and outputs.scale == "probabilities" and not (may_use_rows and are_zeros_and_ones(examples.y)):
        # They may be proportions, or an autoencoder's pixels, so they are given as they are.
        outputs = Outputs("quantities") if examples.y.is_floating_point() else outputs
    if not may_use_rows and fitted is None and not isinstance(experiment.model, BuiltIn):
        # The largest label and token are some client's, and only a built-in model has to be rebuilt from them.
        classes = (problem.output_shape or (1,))[-1 if outputs.classes_last else 0]
        has_classes = fitting.has_labels(federation) and len(shapes.outputs) == examples.y.dim()
        shapes = Shapes(shapes.inputs, (classes, *shapes.outputs[1:]) if has_classes else shapes.outputs)
    are_bytes = isinstance(examples, TensorExamples) and examples.x.dtype == torch.uint8
    pixels = examples.scales_bytes
    return Predictor(shapes, outputs, pixels, fitted, unscaled_bytes=are_bytes and not pixels)


def model_without_targets(
    experiment: Experiment, federation: Federation, like: torch.Tensor
) -> tuple[torch.nn.Module | None, Predictor | None]:
    """The first player of a game that predicts no targets, if it is a model. `predict` gives its plain outputs."""
    game = experiment.minimax.game
    spec = experiment.model
    fitted = federation.preprocessing
    if game is None or spec is None:
        return None, None
    usual = fitting.shapes_for(federation, Loss(lambda outputs, targets: outputs))
    shapes = game.shapes(usual)
    if not experiment.round_settings.allowed.data_statistics and fitted is None and not isinstance(spec, BuiltIn):
        shapes = replace(shapes, outputs=shapes.outputs if shapes is not usual else (1,), symbols=0)
    plain = fitted.model_copy(update={"target_mean": 0.0, "target_scale": 1.0}) if fitted and shapes is usual else None
    module = started(spec.seeded(shapes, experiment.code, experiment.general.seed), experiment.start, fitted, like)
    return module, Predictor(shapes, Outputs(), False, plain)


def unused_outputs(experiment: Experiment, loaded: Loaded, classes: int) -> tuple[int, ...]:
    """Label i has output i. Those past the named labels are spare, and so are a built-in model's that no row has."""
    federation = loaded.federation
    if (fitted := federation.preprocessing) is not None:
        return tuple(range(max(2, len(fitted.labels)), classes)) if fitted.labels else ()
    sees_all_rows = loaded.population is None and not experiment.engine.remote
    if not (isinstance(experiment.model, BuiltIn) and isinstance(experiment.data, Arrays | OwnRows) and sees_all_rows):
        return ()
    if not (experiment.round_settings.allowed.data_statistics and fitting.has_labels(federation)):
        return ()
    used = {label for table in federation.tables for label in table.y.unique().tolist()}
    return tuple(label for label in range(classes) if label not in used) if len(used) > 1 else ()


def check_structured(experiment: Experiment) -> None:
    """Refuse what needs a batch to be two plain tensors."""
    batches = "batches that are collated or have several parts"
    if experiment.minimax.game is not None:
        raise incompatible("A game", batches, "it cuts its rows out of one tensor of inputs and one of targets")
    if isinstance(experiment.model, BuiltIn):
        raise incompatible(f"The model {experiment.model.name}", batches, "it is sized for rows of one shape")


def with_default_loss(spec: ModelSpec, federation: Federation) -> ModelSpec:
    examples = federation.train.examples
    if examples.keywords:
        if spec.loss is not None:
            reason = "a batch is one mapping, so the model computes its own. To use yours, give pairs (x, y)"
            raise IgnoredOption("model.loss", f"would be ignored: {reason}.")
        return spec
    if not examples.has_targets and (spec.loss is None or spec.loss in LOSSES):
        found = trees.described(examples.take(federation.train.rows[:1])[1])
        raise ModelError(
            f"The built-in losses need one tensor of targets with the rows first, and a batch of one row has {found}. "
            "Give a loss of your own."
        )
    if federation.preprocessing is not None and federation.preprocessing.label_columns:
        return replace(spec, loss=spec.loss or "masked_bce")
    return replace(spec, loss=spec.loss or ("cross_entropy" if fitting.has_labels(federation) else "mse"))


def loss_for(experiment: Experiment, spec: ModelSpec, federation: Federation, like: torch.Tensor) -> Loss:
    if spec.loss is None:
        return OwnLoss()
    if spec.loss in LOSSES:
        return LOSSES[spec.loss]()
    given = spec.function if isinstance(spec, GivenModel) else None
    skips_labels = fitting.has_labels(federation) and fitting.label_range(federation)[0] < 0
    with streams.global_streams(streams.key(experiment.general.seed, "set up")) if given is None else nullcontext():
        function = experiment.code.load(spec.loss) if given is None else given
        with blame(ModelError, "The loss cannot be set up"):
            function = function() if isinstance(function, type) else function
            if isinstance(function, torch.nn.Module):
                function = cast(copy_module(function, share=False), like.dtype, like.device)
    examples = federation.train.examples
    # A collate function may pad with labels that no single row shows, so the user's function is kept.
    if not examples.is_plain and not (examples.has_targets and examples.y.dim() == 1):
        return Loss(function, examples.given)
    return as_loss(function, skips_labels, examples.given)
