"""Lowering a trace to the layers that `passes.c` knows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.kernels.graph.nodes import STRIP, GraphLayer, Kind, simplified, window
from fedkeel.kernels.graph.places import Places
from fedkeel.kernels.kernel import Unsupported
from fedkeel.kernels.trace import CASTS, Node, Trace, pooling_geometry


@dataclass(frozen=True)
class LayerGraph:
    """Layers that each read earlier ones. The last is the output.

    Attributes:
        output_shape: For one row.
        channels_second: Whether the output has its channels before its positions.
        counters: The buffers that count batches.
    """

    layers: list[GraphLayer]
    output_shape: tuple[int, ...]
    channels_second: bool
    counters: list[str]


def as_graph(trace: Trace) -> LayerGraph:
    places = Places(trace.input)
    for node in trace.nodes:
        read = places.read_by(node)
        # An LSTM's initial state may be made by hand. No other layer takes a tensor that the input did not lead to.
        is_constant = not node.tensors or node.function is Tensor.new_zeros
        if node.op in ("query", "count") or is_constant or (node.function in CASTS and node.input not in places):
            continue
        if node.input not in places:
            raise node.refusal()
        node.require_gradient()
        if len(read) != (2 if node.op == "sum" else 1):
            raise node.refusal()
        _add_layer(places, node, *read)

    outputs = trace.output.input
    if outputs not in places or outputs.shape[:1] != (places.rows,):
        raise Unsupported("its output is not that of a layer")
    (found,) = places.read_by(trace.output)
    channels_second = found.dim() > 2 and places.is_whole(found.movedim(1, -1))
    ordered = found.movedim(1, -1) if channels_second else found.reshape(places.rows, -1, places.channels(found))
    last = places.source(ordered)
    counters = [node.weights["counter"] for node in trace.nodes if node.op == "count"]
    return LayerGraph(simplified(places.layers, last), tuple(outputs.shape[1:]), channels_second, counters)


def _add_layer(places: Places, node: Node, x: Tensor, *addend: Tensor) -> None:
    """Add the layers for one node, or give its result places. `x` holds the places of its input."""
    options, result = node.options, node.result
    match node.op:
        case "sum" | "relu":
            places.add_sum(result, x, *addend)
        case "identity":
            places.put(result, x)
        case "reshape" | "view":
            places.put(result, node.function(x, *node.args[1:], **node.kwargs))
        case "linear":
            places.put(result, _add_linear(places, x, result.shape[-1], node.weights))
        case "conv":
            if options["groups"] != 1:
                raise Unsupported("a convolution has groups")
            moves = {key: options[key] for key in ("stride", "padding", "dilation")}
            geometry = window(x.shape[2:], options["size"], result.shape[2:], **moves)
            places.add_planes(result, Kind.FILTER, x, window=geometry, tensors=node.weights)
        case "max_pool" if options["dilation"] == [1, 1]:
            moves = {key: options[key] for key in ("stride", "padding")}
            geometry = window(x.shape[2:], options["kernel_size"], result.shape[2:], **moves)
            places.add_planes(result, Kind.MAX_POOL, x, window=geometry)
        case "norm":
            places.add_planes(result, Kind.NORM, x, tensors=node.weights, **options)
        case "embedding":
            source = places.source(x[..., None])
            shape = places.layers[source].positions, result.shape[-1]
            table = {"image": (options["symbols"], 1)}
            places.put(result, places.add(Kind.EMBEDDING, source, *shape, window=table, tensors=node.weights))
        case "lstm":
            _add_lstm(places, node, x, **options)
        case _ if _is_mean_of_planes(node):
            places.add_planes(result, Kind.MEAN, x)
        case _:
            raise node.refusal()


def _add_linear(places: Places, x: Tensor, width: int, weights: dict[str, str]) -> Tensor:
    """A filter that covers a flattened image, or else one position at a time. Returns its places."""
    channels = places.channels(x)
    flattened = x.dim() == 2 and x.shape[1] > channels
    source = places.source(x.unflatten(1, (channels, -1)).mT if flattened else x)
    line = 1, places.layers[source].positions
    geometry = window(line, line, (1, 1)) if flattened else window(line, (1, 1), line)
    return places.add(Kind.FILTER, source, geometry["result"][1], width, window=geometry, tensors=weights)


def _add_lstm(places: Places, node: Node, x: Tensor, depth: int, width: int, batch_first: bool) -> None:
    """Add, for each layer of an LSTM, a filter that gives the four gates' inputs and a recurrence."""

    def weights(suffix: str) -> dict[str, str]:
        return {role.removesuffix(suffix): name for role, name in node.weights.items() if role.endswith(suffix)}

    x = x if batch_first else x.transpose(0, 1)
    if width % STRIP or x.dim() != 3 or len(x) != places.rows:
        raise Unsupported(f"its LSTM's width is not a multiple of {STRIP}, or it does not run along each row")
    last_states = []
    for layer in range(depth):
        _add_linear(places, x, 4 * width, weights(f"_ih_l{layer}"))
        gates = places.layers[-1]
        details = {"window": gates.window, "tensors": weights(f"_hh_l{layer}")}
        x = places.add(Kind.RECURRENCE, len(places.layers) - 1, gates.positions, width, **details)
        last_states.append(x[:, -1])
    outputs, hidden, _ = node.result
    places.put(outputs, x if batch_first else x.transpose(0, 1))
    places.put(hidden, torch.stack(last_states))


def _is_mean_of_planes(node: Node) -> bool:
    if node.input.dim() != 4:
        return False
    if node.function in (Tensor.mean, torch.mean):
        dimensions = node.named("dim").get("dim")
        return isinstance(dimensions, tuple | list) and {each % 4 for each in dimensions} == {2, 3}
    if node.function is functional.avg_pool2d:
        given = node.named("kernel_size stride padding ceil_mode with_padding divisor_override")
        pool = pooling_geometry(given)
        covers_plane = pool["kernel_size"] == list(node.input.shape[2:])
        return covers_plane and not (any(pool["padding"]) or given.get("divisor_override"))
    return node.function is functional.adaptive_avg_pool2d and math.prod(node.result.shape[2:]) == 1
