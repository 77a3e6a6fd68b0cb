"""From a module and its loss to a plan, which is held against PyTorch before it is used."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from fedkeel.core import streams, trees
from fedkeel.core.phrases import some
from fedkeel.errors import ModelError, describe_failure
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.network import ClientReplicas, Network
from fedkeel.kernels.trace import NOT_PARAMETERS, CheckedTrace, Trace
from fedkeel.kernels.trial_runs import made_up_rows
from fedkeel.ondevice import library
from fedkeel.tasks.losses import LOSSES as ALL_LOSSES
from fedkeel.transports.devices import format
from fedkeel.transports.devices.format import (
    LOSSES,
    MOST_LAYERS,
    MOST_NUMBERS,
    Kind,
    Layer,
    Plan,
    Request,
    RowForm,
    Slot,
)
from fedkeel.transports.devices.layers import layers_of

TRIAL_ROWS = 3
TRIAL_TOLERANCE = 1e-2
"""Of the gradient's norm. Rounding stays far below it, unless it tips a ReLU or a maximum the other way."""


class _Slots:
    """Gives each tensor its place, and keeps the names of the parameters that train and have none yet."""

    def __init__(self, network: Network) -> None:
        layout = network.layout
        # A trace runs on a copy of the module, whose parameters have the same memory.
        self._names = {network.template.get_parameter(name).data_ptr(): name for name in layout.names}
        self.unused = dict(zip(layout.names, accumulate([0, *layout.sizes]), strict=False))

    def __call__(self, tensor: Tensor | None) -> Slot:
        if tensor is None:
            return None
        if not tensor.requires_grad:
            return tensor.detach().double().numpy()
        if not isinstance(tensor, nn.Parameter) or (name := self._names.get(tensor.data_ptr())) is None:
            raise Unsupported(NOT_PARAMETERS)
        if name not in self.unused:
            raise Unsupported(f"two layers share the parameter {name}")
        return self.unused.pop(name)


def _trains(layer: Layer) -> bool:
    return isinstance(layer.weight, int) or isinstance(layer.bias, int)


def _folded(first: Layer, second: Layer) -> Layer | None:
    """One layer for the two, if the second is a fixed scale and shift that the first's frozen weights can take up."""
    channels = second.takes[0]
    if second.kind != Kind.SCALE or first.kind > Kind.SCALE or first.gives[0] != channels:
        return None
    if _trains(first) or _trains(second):
        return None
    weight = np.ones(channels) if first.weight is None else np.asarray(first.weight)
    scale = np.ones(channels) if second.weight is None else np.asarray(second.weight)
    bias = scale * (0 if first.bias is None else first.bias) + (0 if second.bias is None else second.bias)
    return replace(first, weight=weight.reshape(channels, -1) * scale[:, None], bias=bias)


def _chain(trace: Trace, slots: _Slots, loss: str) -> list[Layer]:
    layers: list[Layer] = []
    current = trace.input
    of_the_rows = {id(current)}
    for node in trace.nodes:
        taken = [tensor for tensor in node.tensors if id(tensor) in of_the_rows]
        if node.op == "query" or not taken:
            continue
        if len(taken) > 1 or taken[0] is not current:
            raise Unsupported(f"its call to {node.name} is not a step in one chain of layers")
        if not isinstance(node.result, Tensor) or node.result.dtype != torch.float32:
            raise Unsupported(f"it calls {node.name}")
        # Cross-entropy takes a log_softmax itself, and a second one changes nothing.
        is_needless = loss == "cross_entropy" and node.name == "log_softmax" and node.result is trace.output.input
        is_cut = node.name == "detach" or not node.has_gradient
        for layer in [] if is_needless or node.name == "detach" else layers_of(node, current, slots):
            folded = _folded(layers[-1], layer) if layers else None
            layers = [*layers, layer] if folded is None else [*layers[:-1], folded]
        if is_cut and any(map(_trains, layers)):
            raise Unsupported("part of it defines its own gradient, or has none")
        current = node.result
        if current.shape[:1] != trace.input.shape[:1]:
            raise Unsupported(f"its call to {node.name} mixes the rows of a batch")
        of_the_rows.add(id(current))
    if trace.output.input is not current:
        raise Unsupported("its output is not that of its last layer")
    return layers


def _lowered(network: Network, form: RowForm, trace: Trace) -> Plan:
    slots = _Slots(network)
    layers = _chain(trace, slots, network.loss.name)
    if slots.unused:
        raise Unsupported(f"no layer uses {some(list(slots.unused))}. Freeze or remove what is not used")
    if network.loss.name == "cross_entropy" and trace.output.input.dim() != 2:
        raise Unsupported("its cross_entropy has several labels for each row")
    frozen = sum(slot.size for each in layers for slot in (each.weight, each.bias) if isinstance(slot, np.ndarray))
    if len(layers) > MOST_LAYERS or max(frozen, network.layout.size) > MOST_NUMBERS:
        raise Unsupported(f"it has over {MOST_LAYERS} layers or {MOST_NUMBERS:,} parameters")
    return format.write_plan(layers, network.loss.name, network.layout.size, form)


def _check_rows_and_loss(network: Network) -> None:
    loss = network.loss
    if loss.name not in LOSSES or type(loss) is not ALL_LOSSES[loss.name]:
        found = "one of your own" if loss.name == "custom" else loss.name
        found = found if loss.name not in LOSSES else f"a {loss.name} with class weights or on sequences"
        raise Unsupported(f"its loss is {found}, and devices have {', '.join(LOSSES)}, the first and last on logits")
    x, y = network.sample(2)
    if not isinstance(x, Tensor) or not isinstance(y, Tensor):
        raise Unsupported("its batches are not two plain tensors")
    if x.dtype != torch.float32:
        raise Unsupported(f"its inputs are {str(x.dtype).removeprefix('torch.')}, and not float32")
    if loss.name == "cross_entropy" and y.is_floating_point():
        raise Unsupported("its cross_entropy has probabilities for targets, and not labels")


def _check_buffers(network: Network) -> None:
    behaviour = network.trial.behaviour
    if behaviour.written or behaviour.integer_buffer or network.trial.signature[2] > 0:
        raise Unsupported("it changes its own buffers or parameters as it runs")


def targets_for(plan: Plan, y: Tensor) -> Tensor:
    return y if plan.loss == "cross_entropy" else y.float()


def model_vector(network: Network) -> Tensor:
    return network.layout.join(network.template.get_parameter(name).detach() for name in network.layout.names)


def trial_error(plan: Plan, network: Network) -> float:
    """How far the runtime's gradient on made-up rows is from PyTorch's, relative to its norm."""
    x, y = made_up_rows(*network.sample(TRIAL_ROWS))
    start = model_vector(network)
    # A batch is one row twice, so that the shuffle cannot change which row gets which dropout mask.
    errors = []
    for row in range(TRIAL_ROWS):
        one_x, one_y = trees.rows_of((x, y), torch.tensor([row, row]))
        parameters, buffers = network.layout.split(start.clone()), dict(network.initial_buffers())
        keys = streams.derive(row, 0)
        _, parts = network.gradients(parameters, buffers, one_x, one_y, keys, 0, ClientReplicas(), 0)
        zipped = zip(parameters, parts, strict=True)
        expected = network.layout.join(torch.zeros_like(like) if part is None else part for like, part in zipped)
        if not 0 < (norm := float(expected.norm())) < math.inf:
            continue
        # A step as long as the model, so that little of it is lost in rounding.
        lr = max(1.0, float(start.norm())) / norm
        request = Request(plan=plan.id, run=0, key=row, round=1, batch_size=2, steps=1, lr=lr)
        content = format.write_request(request, start.numpy())
        visited = library.visit(plan.content, content, one_x.numpy(), targets_for(plan, one_y).numpy())
        found = torch.tensor(format.read_reply(visited.reply, plan, request).residual) / -lr
        errors.append(float((found - expected).norm()) / norm)
    return float(np.median(errors)) if errors else 0.0


def plan_for(network: Network, batch_size: int, form: RowForm) -> Plan:
    """For a network that has been observed. Whatever the runtime cannot do as PyTorch would is a `ModelError`."""
    try:
        _check_rows_and_loss(network)
        if reason := network.trial.behaviour.obstacle:
            raise Unsupported(reason)
        traced = CheckedTrace(
            partial(_lowered, network, form),
            network.template,
            lambda rows: network.sample(rows)[0],
            min(batch_size, 16),
        )
        _check_buffers(network)
        if library.library() is not None and not (error := trial_error(traced.lowered, network)) <= TRIAL_TOLERANCE:
            raise Unsupported(f"in a trial its gradient was {error:.0%} from PyTorch's, as it can be with hooks")
    except (Unsupported, library.Refusal) as obstacle:
        reason = str(obstacle).removesuffix(".")
        raise ModelError(f"The device runtime cannot train this model: {reason[0].lower()}{reason[1:]}.") from None
    except Exception as failure:
        raise ModelError(
            f"The device runtime cannot train this model: a trial raised {describe_failure(failure)}"
        ) from failure
    return traced.lowered
