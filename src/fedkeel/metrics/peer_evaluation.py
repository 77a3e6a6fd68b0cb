"""What a model shows on one client's validation rows: its score, and the features of its neural tangent kernel."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from fedkeel.core import streams, trees
from fedkeel.core.arrays import Ints
from fedkeel.core.model import Model
from fedkeel.core.options import IgnoredOption, OptionError
from fedkeel.core.peers import EvaluationSettings, JudgingRows, PeerEvaluation
from fedkeel.core.phrases import counted, some
from fedkeel.core.trees import BatchInputs, Tree
from fedkeel.data.examples import Examples
from fedkeel.data.federation import Federation
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.network import Network
from fedkeel.kernels.replica import Replica
from fedkeel.kernels.trial_runs import layer_inputs
from fedkeel.metrics.held_out import rows_in_a_chunk
from fedkeel.metrics.peer_scores import RunningScore, coverage
from fedkeel.tasks.outputs import Outputs
from fedkeel.tasks.task import Batch

FEWEST_ROWS = 4
"""The kernels of two centred rows always agree, and those of three nearly always."""

MOST_KERNEL_ROWS, MOST_KERNEL_PIXELS = 128, 2048
"""A kernel of more would cost as much as the forward pass of a small network."""

MOST_JACOBIAN_ROWS = 32
MOST_JACOBIAN_BYTES = 2 << 30

_MOST_CLIENTS_NAMED = 20
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def _is_head(module: nn.Module) -> bool:
    if isinstance(module, _CONVOLUTIONS):
        return {*module.kernel_size, *module.stride, module.groups} == {1}
    return isinstance(module, nn.Linear)


def _find_head(network: Network, x: Tree, wanted: str | None) -> str:
    """The last layer with parameters to run in a trial, unless one is named."""
    layers = {name: layer for name, layer in network.template.named_modules() if list(layer.parameters(recurse=False))}
    ran = layer_inputs(network.template, x, layers)
    usable = [name for name in ran if _is_head(layers[name])]
    head = next(reversed(ran), "") if wanted is None else wanted
    if head not in usable:
        choices = f"Name one of {', '.join(usable[-8:])}, or set" if usable else "Set"
        found = f"the last layer, {head}," if wanted is None else repr(head)
        complaint = f"should be a Linear layer or a 1x1 convolution that runs, and {found} is not one."
        raise OptionError("algorithm.head", f'{complaint} {choices} algorithm.score = "full".')
    if not getattr(ran[head], "requires_grad", False):
        raise OptionError(
            'algorithm.score = "last_layer"',
            "compares the inputs of the final layer, and this model has no hidden layer that trains, so every model "
            'would agree with every other. Use a model with one, or set algorithm.score = "none" to rely on the guard.',
        )
    return head


def judging_rows(federation: Federation) -> list[JudgingRows]:
    """Training rows stand in for too few validation rows. They flatter a client's own model, so it errs to refuse."""
    train = federation.train
    validation = federation.validation
    y = _first_row(federation)[1] if train.examples.has_targets else train.examples.y[:1]
    # Each pixel of a mask, or position of a sequence, counts as a row.
    fewest = 1 if (y.dim() > 2 or not y.is_floating_point()) and y.numel() >= FEWEST_ROWS else FEWEST_ROWS
    held = np.zeros_like(train.counts) if validation is None else validation.counts
    found: list[JudgingRows] = np.select(
        [held >= fewest, train.counts >= fewest], ["validation", "training"], "none"
    ).tolist()
    return found


def warnings_on_judges(judges: Mapping[str, JudgingRows]) -> list[str]:
    """Which clients, given by their ids, have too few validation rows, and what they do instead."""
    outcomes = {
        "training": "Too few validation rows, so neighbours are judged on training rows, which is stricter",
        "none": "Too few rows to judge neighbours, so no neighbour's model is mixed in",
    }
    remedies = {"training": " Raise data.validation_fraction.", "none": ""}
    warnings = []
    for rows, outcome in outcomes.items():
        if clients := [client for client, used in judges.items() if used == rows]:
            named = f"{counted(len(clients), 'client')}: {some(clients, _MOST_CLIENTS_NAMED)}"
            warnings.append(f"{outcome}, at {named}.{remedies[rows]}")
    return warnings


def _first_row(federation: Federation) -> Batch:
    split = federation.validation or federation.train
    return split.examples.take(split.rows[:1])


class ValidationScorer:
    """Scores a model on a client's judging rows. The same forward pass gives the final layer's features."""

    def __init__(
        self, network: Network, outputs: Outputs, federation: Federation, examination: EvaluationSettings
    ) -> None:
        train = federation.train
        validation = federation.validation or train
        self._network = network
        self._splits = [validation if rows == "validation" else train for rows in judging_rows(federation)]
        self._train = train
        self._kernel = examination.kernel
        self._outputs = outputs
        self._chunk = rows_in_a_chunk(validation, network.activation_bytes)
        self._threads = threading.local()
        self._coverage: dict[int, float] = {}
        x, y = _first_row(federation)
        if examination.needs_coverage and not (outputs.classifies and train.examples.has_targets and y.numel() == 1):
            reason = "it concerns clients that lack classes, and these rows do not each have one class label"
            raise IgnoredOption('algorithm.guard = "skew"', f"would be ignored: {reason}. Use true.")
        self._head = _find_head(network, x, examination.head) if self._kernel == "last_layer" else None
        if self._kernel == "full" and not (train.examples.has_targets or outputs.within):
            reason = "differentiates each row's outputs, and these batches have only a loss. Use last_layer or none."
            raise OptionError('algorithm.score = "full"', reason)
        needed = MOST_JACOBIAN_ROWS * network.layout.size * 4
        if self._kernel == "full" and needed > MOST_JACOBIAN_BYTES:
            raise OptionError('algorithm.score = "full"', f"would need {needed >> 30} GiB for this model's Jacobian.")

    def _chunks(self, client: int) -> Iterator[Batch]:
        """A client's rows. One thread shows them to model after model, so it keeps them if they are a single chunk."""
        split = self._splits[client]
        rows = split.of(client)
        # A module may change its input in place, which the versions show.
        latest = getattr(self._threads, "latest", None)
        if latest is not None and latest[:2] == (client, _versions(latest[2][0])):
            yield latest[2]
            return
        for begin in range(0, len(rows), self._chunk):
            batch = _finite_only(split.examples.take(rows[begin : begin + self._chunk]))
            if trees.count_rows(batch[0]):
                if len(rows) <= self._chunk:
                    self._threads.latest = client, _versions(batch[0]), batch
                yield batch

    def __call__(self, client: int, model: Model, with_features: bool) -> PeerEvaluation:
        network = self._network
        split = self._splits[client]
        rows = split.of(client)
        running = RunningScore(network.loss, self._outputs)
        features = []
        heard: list[Tensor] = []

        def keep(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            heard[:] = [inputs[0].movedim(1, -1) if isinstance(layer, _CONVOLUTIONS) else inputs[0]]

        listens = with_features and self._head is not None
        sizes = [min(len(rows), self._chunk), len(rows) % self._chunk or self._chunk]
        if self._kernel == "full":
            sizes.append(1)
        with ExitStack() as stack:
            stack.enter_context(blame(ModelError, "Examining a model failed"))
            module = stack.enter_context(network.evaluating(model, sizes, int(rows[0])))
            if listens:
                stack.enter_context(module.module.get_submodule(str(self._head)).register_forward_pre_hook(keep))
            for x, y in self._chunks(client):
                running.add(module(x), y, x.rows if isinstance(x, BatchInputs) else None)
                if heard:
                    most = MOST_KERNEL_ROWS if heard[0].dim() == 2 else MOST_KERNEL_PIXELS
                    features.append(_sampled(heard.pop(), most * trees.count_rows(x) // len(rows)))
            if with_features and self._kernel == "full":
                features = [self._jacobian_features(module, split.examples, rows[:MOST_JACOBIAN_ROWS])]
        found = (features[0] if len(features) == 1 else torch.cat(features)) if features else None
        if client not in self._coverage:
            self._coverage[client] = coverage(self._train.examples.y[self._train.of(client)], running.classes)
        return PeerEvaluation(running.score, running.loss, found, running.skill, running.losses, self._coverage[client])

    def _jacobian_features(self, module: Replica, examples: Examples, rows: Ints) -> Tensor:
        """A square root of the kernel summed over outputs, so that only one output's Jacobian is held at a time."""
        parameters = module.parameters
        alone = [row for row in map(examples.take, rows[:, None]) if trees.is_finite(row)]
        each = MOST_JACOBIAN_ROWS // max(1, len(alone))
        outputs: list[Tensor] = []
        with torch.enable_grad():
            for x, y in alone:
                output, y = self._outputs.logits_and_labels(module(x), y)
                classified = self._outputs.classes(output, y)
                logits = output.reshape(1, -1) if classified is None else classified[0].movedim(1, -1)
                outputs += _sampled(logits, each).unbind()
            kernel = parameters[0].new_zeros((len(outputs), len(outputs)))
            for column in zip(*(output.unbind() for output in outputs), strict=True):
                slopes = (
                    torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
                    for value in column
                )
                jacobian = torch.stack([self._network.layout.join(slope) for slope in slopes])
                kernel += jacobian @ jacobian.T
        if not kernel.isfinite().all():
            return kernel
        values, vectors = torch.linalg.eigh(kernel)
        root: Tensor = vectors * values.clamp(min=0).sqrt()
        return root


def _versions(x: Tree) -> list[int]:
    return [tensor._version for tensor in trees.tensors(x)]


def _finite_only(batch: Batch) -> Batch:
    """The batch without the rows that hold NaN, which would make every model look non-finite."""
    x, y = batch
    if math.isfinite(sum(part.sum() for part in trees.tensors(batch))):
        return batch
    if isinstance(x, BatchInputs):
        kept = [row for row in range(x.rows) if trees.is_finite(x.again(np.array([row])))]
        return x.again(np.array(kept)) if kept else (replace(x, rows=0), y)
    finite = trees.finite_rows(batch)
    return trees.select(x, finite), y[finite]


def _sampled(features: Tensor, most: int) -> Tensor:
    """`[..., p]` as rows, and the same random few of them for every model."""
    leading = features.shape[:-1]
    if (count := math.prod(leading)) <= max(most, 1):
        return features.reshape(count, -1)
    return features[_chosen(leading, max(most, 1))]


@lru_cache(maxsize=64)
def _chosen(shape: tuple[int, ...], count: int) -> tuple[Tensor, ...]:
    chosen = np.sort(streams.generator(0, "features").choice(math.prod(shape), count, replace=False))
    return tuple(torch.from_numpy(axis) for axis in np.unravel_index(chosen, shape))
