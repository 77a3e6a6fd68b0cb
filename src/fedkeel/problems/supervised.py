"""A module and a loss on the clients' rows: checked, tried out, and given a kernel and a scorer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.model import Model, ModelInfo, TrialStep
from fedkeel.core.options import OptionError
from fedkeel.core.problem import Participants
from fedkeel.core.randomness import Randomness
from fedkeel.core.torch_settings import without_compiling
from fedkeel.core.training import Objective, StepRule, Work
from fedkeel.core.traits import Need
from fedkeel.data.examples import Examples, TensorExamples, fingerprint
from fedkeel.data.federation import Federation, Split
from fedkeel.data.structured import Stacked
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.batches import Batches, steps_per_epoch
from fedkeel.kernels.choose import Choice, choose
from fedkeel.kernels.copies import copy_module, frozen_in_half
from fedkeel.kernels.graph.worth import Schedule
from fedkeel.kernels.kernel import Block
from fedkeel.kernels.network import Network
from fedkeel.kernels.optimizer import Descent
from fedkeel.kernels.trial import TRIAL_SIZES
from fedkeel.kernels.trial_runs import made_up_rows, on_a_copy, outputs_of
from fedkeel.metrics.held_out import Scorer
from fedkeel.metrics.set_loss import SetLoss
from fedkeel.models.spec import StatedOutputs
from fedkeel.problems import fitting
from fedkeel.problems.output_checks import work_out
from fedkeel.problems.weights import weights_of, with_weights
from fedkeel.tasks.losses import Loss
from fedkeel.tasks.outputs import Outputs
from fedkeel.tasks.own_loss import own_outputs

POOLED_ID = "all"
_LARGEST_ASSUMED_BATCH = 1024


@dataclass(frozen=True, kw_only=True)
class Training:
    """How the clients' rows are to be trained on.

    Attributes:
        like: Has the run's dtype and device.
        pooled: All rows train as those of one client.
        needs: The algorithm's.
        scored: The clients of the federation that count in the scores.
        schedule: How much of it there is, which decides whether compiling is repaid.
        may_use_rows: Whether the clients' values may decide anything that the run releases, such as its kernel.
    """

    rule: StepRule
    like: Tensor
    kernel: Choice
    pooled: bool
    scored: Bools
    may_use_rows: bool
    schedule: Schedule
    needs: tuple[Need, ...] = ()

    def rows_of(self, federation: Federation) -> tuple[Sequence[str], Split]:
        """The clients that train, and their rows."""
        return ([POOLED_ID], federation.train.merged()) if self.pooled else (federation.ids, federation.train)

    def participants(self, ids: Sequence[str], rows: Ints, network: Network) -> Participants:
        return Participants.by_rows(ids, rows, steps_per_epoch(rows, self.rule.batch_size, network.has_batch_norm))

    def largest_batch(self, train: Split) -> int:
        """What a kernel is chosen for."""
        return min(self.rule.batch_size, int(train.counts.max()) if self.may_use_rows else _LARGEST_ASSUMED_BATCH)

    def batches(self, train: Split, network: Network) -> dict[int, float]:
        """By their size, how many a core is expected to take. None are counted if they could not be traced."""
        if not (train.examples.is_plain or (isinstance(train.examples, Stacked) and self.may_use_rows)):
            return {}
        rows = train.counts if self.may_use_rows else np.array([self.largest_batch(train)])
        return self.schedule.batches(rows, self.rule.batch_size, network.has_batch_norm)


def trial_step(network: Network, *more_signature: float, changes_when_run: bool) -> TrialStep:
    """What the network has just observed."""
    behaviour = network.trial.behaviour
    signature = [value if math.isfinite(value) else 1.0 for value in (*network.trial.signature, *more_signature)]
    return TrialStep(
        loss=abs(signature[0]),
        signature=signature,
        learns_buffers=signature[2] > 0,
        integer_buffer=behaviour.integer_buffer,
        assigned=next((name for name in network.layout.names if name in behaviour.written), None),
        shared_state=behaviour.carried,
        changes_when_run=changes_when_run,
        changes_outside=network.trial.changes_outside,
        runs_alone=behaviour.shares_state or behaviour.randomness is Randomness.GLOBAL,
        operations=network.trial.operations,
    )


def hashes(federation: Federation, model: ModelInfo) -> dict[str, str]:
    initial = fingerprint(*model.weights(model.initial).values(), *model.adversary(model.initial).values())
    trained = f"{streams.text_key(' '.join(model.layout.names)):x}"
    return {"data": federation.fingerprint(), "initial model": initial.hex(), "set of frozen parameters": trained}


class Supervised:
    """Client i minimises the mean loss over its training rows. Nothing here changes once it has been made.

    Args:
        key: Seeds the module's lazy layers.
        unused_outputs: Given the number of classes, those that no label has.
        constrain: Gives the model its domain.

    Attributes:
        given_data: The rows as they were read, and `federation` the same in the run's types and on its device.
        example: A few rows that the module takes. Plain ones are made up, unless it fails on those.
        output_shape: For one row, if the outputs are a tensor.
        rounded: What was given in float64 and gives another result without that precision.
        is_cast_up: The module has frozen weights in half precision, and the run's copy has them in its own dtype.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        federation: Federation,
        training: Training,
        *,
        key: int,
        stated_outputs: StatedOutputs | None,
        unused_outputs: Callable[[int], tuple[int, ...]],
        constrain: Callable[[ModelInfo], ModelInfo],
    ) -> None:
        fitted = fitting.fit_together(module, loss, federation, training.like, key, not training.may_use_rows)
        self.given_data = federation
        self.federation = fitted.federation
        self.rounded = fitted.rounded
        self.is_cast_up = bool(frozen_in_half(module)) and not frozen_in_half(fitted.template)
        self.training = training
        self.network = network = Network(fitted.template, fitted.loss)
        ids, self.train = training.rows_of(self.federation)

        rows = fitting.sample_rows(self.train)
        real = self.train.examples.take(rows)
        made_up = made_up_rows(*real)
        with blame(ModelError, "A trial step of training failed"), without_compiling():
            network.observe(*real)
            trial = trial_step(network, changes_when_run=fitted.changes_when_run)
            tried: tuple[Examples, Ints] = self.train.examples, rows
            if not training.may_use_rows:
                network.observe_made_up(*made_up)
                if self.train.examples.is_plain:
                    tried = TensorExamples(*made_up), np.arange(len(rows))
            x = network.layout.join(fitted.template.get_parameter(name).detach() for name in network.layout.names)
            initial = Model(x, network.initial_buffers())
            block, batch = partial(self._trial_block, *tried, initial), training.largest_batch(self.train)
            batches, has_own_loss = training.batches(self.train, network), "loss" in training.needs
            self.kernel, self.kernel_choice = choose(
                network, training.kernel, self.train.examples, batch, batches, block, training.rule, has_own_loss
            )
        try:
            # Made-up lengths and masks could give a structured batch's outputs another shape.
            self._read_outputs(stated_outputs, unused_outputs, *(made_up if self.train.examples.is_plain else real))
        except ModelError:
            self._read_outputs(stated_outputs, unused_outputs, *real)
        self.clients = training.participants(ids, self.train.counts, network)
        model = ModelInfo(
            layout=network.layout,
            initial=initial,
            trial=trial,
            weights=partial(weights_of, network.template, network.layout),
            assemble=partial(with_weights, network.template),
            reinitialise=partial(_reinitialised, network, x.device),
        )
        self.model = constrain(model)

    def _read_outputs(
        self, stated: StatedOutputs | None, unused: Callable[[int], tuple[int, ...]], x: trees.Tree, y: trees.Tree
    ) -> None:
        network, examples = self.network, self.train.examples
        is_whole = examples.keywords or not examples.has_targets
        if is_whole and stated not in (None, "other"):
            reason = "it describes one tensor of outputs beside one of targets, which these batches do not have"
            raise OptionError(f'model.outputs = "{stated}"', f"does not fit: {reason}.")
        self.example = x, y

        def read(module: nn.Module) -> tuple[Any, Outputs]:
            with torch.set_grad_enabled(not is_whole):
                outputs = outputs_of(module, x)
            if not is_whole:
                return trees.apply(Tensor.detach, outputs), work_out(network.loss, outputs, y, stated)
            return outputs, own_outputs(module, x, outputs) if examples.keywords and not stated else Outputs()

        with blame(ModelError, "The model failed in evaluation mode"):
            outputs, self.outputs = on_a_copy(network.template, read, trees.device(x))
        self.output_shape = tuple(outputs.shape[1:]) if isinstance(outputs, Tensor) else None
        if self.outputs.kind == "classes" and len(self.output_shape or ()) == 1:
            self.outputs = replace(self.outputs, unused=unused(outputs.shape[1]))
        if self.outputs.within and self.outputs.kind == "classes" and examples.has_targets:
            fitting.check_classes(self.given_data, self.outputs.logits_and_labels(outputs, y)[0].shape[-1])
        self._set_loss = SetLoss(network, x, (outputs, y), examples.is_padded)
        self.scorer = Scorer(network, self.federation, self.outputs, self._set_loss, self.training.scored)

    def scorer_of(self, test: Split) -> Scorer:
        """One that has other test rows, and no validation rows."""
        federation = replace(self.federation, validation=None, test=test)
        return Scorer(self.network, federation, self.outputs, self._set_loss, self.training.scored)

    def _trial_block(self, examples: Examples, sample: Ints, initial: Model, size: int | None = None) -> Block:
        """Three clients with unequal steps and a short last batch, which is where kernels could differ.

        Given a `size` of batch, it is one client with two steps.
        """
        network, rule = self.network, self.training.rule
        offsets, steps = ([0, 8, 16, 20], [3, 3, 2]) if size is None else ([0, 2 * size], [2])
        split = Split(examples, np.resize(sample, offsets[-1]), np.array(offsets))
        batch_size = size or min(max(TRIAL_SIZES), rule.batch_size)
        k = len(steps)
        # A learning rate scaled to the gradient keeps the trial finite whatever the scale of the data.
        norm = network.trial.signature[1]
        lr = np.full(k, 0.01 / (norm if 1 < norm < math.inf else 1))
        work = Work(np.arange(k), lr, np.array(steps), streams.derive(0, np.arange(k)))
        # Decay that is strong enough to show which parameters a kernel leaves out of it.
        tried = StepRule(batch_size, weight_decay=1.0 if rule.weight_decay or rule.decoupled_decay else 0.0)
        descent = Descent(network.layout, tried, Objective(initial.x), work.lr)
        batches = Batches(split, work, batch_size, network.has_batch_norm and size is None)
        return Block(work, batches, descent, initial.stacked_buffers(k))


def _reinitialised(network: Network, device: torch.device, key: int) -> Tensor:
    """Layers are reset as they were built. A parameter that none resets gets noise of its initial size."""
    module = copy_module(network.template, share=False)
    trained = [layer for layer in module.modules() if any(p.requires_grad for p in layer.parameters())]
    resetting = [layer for layer in trained if callable(getattr(layer, "reset_parameters", None))]
    # A frozen parameter may share its memory, so one that will be reset gets its own first.
    written = {id(parameter) for layer in resetting for parameter in layer.parameters()}
    randomness = Randomness.GLOBAL if network.trial.behaviour.own_code else Randomness.TORCH
    with randomness.seeded(key, device):
        for parameter in module.parameters():
            if parameter.requires_grad or id(parameter) in written:
                parameter.data = torch.randn_like(parameter) * parameter.data.square().mean().sqrt()
        for layer in resetting:
            layer.reset_parameters()  # type: ignore[operator]
    return network.layout.join(module.get_parameter(name).detach() for name in network.layout.names)
