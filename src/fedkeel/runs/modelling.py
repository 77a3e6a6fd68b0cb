"""What `[model]` becomes once the rows are known: a module, a loss and a predictor."""

import torch

from fedkeel.core.options import OptionError
from fedkeel.data.examples import TensorExamples
from fedkeel.data.federation import Federation
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.losses import LOSSES, BinaryCrossEntropy, CrossEntropy, Loss, RowLoss, as_loss
from fedkeel.kernels.replica import cast, copy_module
from fedkeel.models.spec import BuiltIn, GivenModel, ModelSpec, Shapes
from fedkeel.problems import fitting
from fedkeel.runs import memory
from fedkeel.runs.experiment import Experiment
from fedkeel.runs.predict import Predictor


def module_for(experiment: Experiment, spec: ModelSpec, shapes: Shapes, like: torch.Tensor) -> torch.nn.Module:
    """A built-in model's size is known before it takes any memory."""
    if isinstance(spec, BuiltIn):
        with torch.device("meta"):
            outline = spec.build(shapes, experiment.code)
        memory.check_model(experiment, outline, like)
    module = spec.seeded(shapes, experiment.code, experiment.general.seed)
    memory.check_model(experiment, module, like)
    return module


def predictor_for(federation: Federation, loss: Loss, shapes: Shapes) -> Predictor:
    binary, examples = isinstance(loss, BinaryCrossEntropy), federation.train.examples
    classifies = (
        binary or isinstance(loss, CrossEntropy) if isinstance(loss, RowLoss) else fitting.has_labels(federation)
    )
    pixels = isinstance(examples, TensorExamples) and examples.pixels is not None
    return Predictor(shapes, classifies, binary, pixels, federation.preprocessing)


def loss_for(experiment: Experiment, spec: ModelSpec, federation: Federation, like: torch.Tensor) -> Loss:
    assert spec.loss is not None
    if spec.loss in LOSSES:
        return LOSSES[spec.loss]()
    function = spec.function if isinstance(spec, GivenModel) and spec.function else experiment.code.load(spec.loss)
    skips_labels = fitting.has_labels(federation) and fitting.label_range(federation)[0] < 0
    with blame(ModelError, "The loss cannot be set up"):
        function = function() if isinstance(function, type) else function
        if isinstance(function, torch.nn.Module):
            function = cast(copy_module(function, share=False), like.dtype, like.device)
    loss = as_loss(function, skips_labels)
    refuses_a_column = isinstance(loss, RowLoss) or isinstance(function, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss)
    if federation.train.examples.column and not refuses_a_column:
        # Against [n] labels, outputs of [n, 1] would broadcast.
        return Loss(lambda outputs, targets: loss(outputs, targets.unsqueeze(1)))
    return loss


def classes_to_flip(federation: Federation, loss: Loss, shapes: Shapes) -> int:
    if isinstance(loss, BinaryCrossEntropy):
        return 2
    if not fitting.has_labels(federation) or (isinstance(loss, RowLoss) and not isinstance(loss, CrossEntropy)):
        raise OptionError('attack.name = "label_flip"', "shifts class labels, and these targets are quantities.")
    return shapes.outputs[0]
