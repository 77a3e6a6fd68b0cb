"""Finding a graph of known layers in a module, whatever its class, by watching one forward pass."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedkeel.kernels import calls
from fedkeel.kernels.copies import copy_module
from fedkeel.kernels.dropout import DROPOUTS
from fedkeel.kernels.graph.nodes import STRIP, Kind, Layer, simplified, window
from fedkeel.kernels.graph.places import Places
from fedkeel.kernels.kernel import Unfit

_VIEWS = calls.RESHAPES | {
    Tensor.t,
    Tensor.permute,
    Tensor.transpose,
    Tensor.__getitem__,
    torch.permute,
    torch.transpose,
}
_SUMS = {Tensor.add, Tensor.add_, torch.add}


@dataclass(frozen=True)
class Graph:
    """The last layer is the output.

    Attributes:
        output_shape: For one row.
        channels_second: Whether the output has its channels before its positions.
        counters: The buffers that count batches.
    """

    layers: list[Layer]
    output_shape: tuple[int, ...]
    channels_second: bool
    counters: list[str]


class _Recorder(TorchFunctionMode):
    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.places, self.counters = Places(x), list[str]()
        self._names = {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
        self._claimed: set[int] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", str(function))
        tensors = calls.tensors_among([*args, *kwargs.values()])
        # What an operation in place reads must be looked up before it is overwritten.
        read = [self.places.of(tensor) for tensor in tensors if tensor in self.places]
        result = function(*args, **kwargs)
        if (name in calls.QUERIES and not isinstance(result, Tensor)) or not tensors:
            return result
        # An LSTM's initial state may be made by hand. No other layer takes a tensor that the input did not lead to.
        if function is Tensor.new_zeros or (function in calls.CASTS and args[0] not in self.places):
            return result
        if function is Tensor.add_ and not read and args[1:] == (1,) and not result.is_floating_point():
            self.counters += self._claim(counter=result).values()
        elif not read or not args or tensors[0] is not args[0] or args[0] not in self.places:
            raise Unfit(f"it calls {name}, which has no tuned form")
        elif not torch.is_grad_enabled():
            raise Unfit("part of it defines its own gradient, or has none")
        elif function in _SUMS and len(read) == len(args) == 2 and not kwargs:
            self.places.add_sum(result, *read)
        elif len(read) > 1 or not self._record(function, read[0], args[1:], kwargs, result):
            is_view = function in _VIEWS or (name == "__get__" and result.requires_grad == args[0].requires_grad)
            if not (is_view and len(tensors) == 1 and result.dtype == args[0].dtype):
                raise Unfit(f"it calls {name}, which has no tuned form")
            self.places.put(result, function(read[0], *args[1:], **kwargs))
        return result

    def _claim(self, **tensors: Tensor | None) -> dict[str, str]:
        """Each gradient is written and not added to, so a parameter may serve only once."""
        given = {role: id(tensor) for role, tensor in tensors.items() if tensor is not None}
        if any(key not in self._names or key in self._claimed for key in given.values()):
            raise Unfit("a layer's weights are shared, or are not parameters")
        self._claimed |= {*given.values()}
        return {role: self._names[key] for role, key in given.items()}

    def _record(self, function: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
        """Whether the call is a known layer. `x` holds the places of its input."""
        places = self.places

        def named(names: str) -> dict[str, Any]:
            return calls.named(tuple(names.split()), args, kwargs)

        if function in calls.RELUS:
            places.add_sum(result, x)
        elif function in DROPOUTS and not (kwargs["training"] and kwargs["p"]):
            places.put(result, x)
        elif function in calls.CASTS:
            return result in places
        elif function is functional.linear:
            places.put(result, self._filter(x, **named("weight bias")))
        elif function is functional.conv2d and x.dim() == 4:
            given = named("weight bias stride padding dilation groups")
            moves = calls.convolution_geometry(given, weight := given["weight"])
            if moves.pop("groups") != 1:
                raise Unfit("a convolution has groups")
            shape = window(x.shape[2:], weight.shape[2:], result.shape[2:], **moves)
            places.add_planes(
                result, Kind.FILTER, x, window=shape, tensors=self._claim(weight=weight, bias=given.get("bias"))
            )
        elif function in (functional.max_pool2d, torch.max_pool2d) and x.dim() == 4:
            pool = calls.pooling_geometry(named("kernel_size stride padding dilation ceil_mode"))
            moves = {key: pool[key] for key in ("stride", "padding")}
            places.add_planes(
                result, Kind.MAX_POOL, x, window=window(x.shape[2:], pool["kernel_size"], result.shape[2:], **moves)
            )
            return bool(pool["dilation"] == [1, 1])
        elif function is functional.batch_norm and kwargs["training"]:
            statistics = {"running_mean": args[0], "running_variance": args[1]}
            tensors = self._claim(weight=kwargs["weight"], bias=kwargs["bias"], **statistics)
            places.add_planes(result, Kind.NORM, x, momentum=kwargs["momentum"], epsilon=kwargs["eps"], tensors=tensors)
        elif function is functional.group_norm:
            tensors = self._claim(weight=kwargs["weight"], bias=kwargs["bias"])
            places.add_planes(result, Kind.NORM, x, groups=args[0], epsilon=kwargs["eps"], tensors=tensors)
        elif _is_mean_of_planes(function, x, args, kwargs, result):
            places.add_planes(result, Kind.MEAN, x)
        elif function is functional.embedding:
            source, (symbols, width) = places.source(x[..., None]), args[0].shape
            table = {"window": {"image": (symbols, 1)}, "tensors": self._claim(weight=args[0])}
            places.put(result, places.add(Kind.EMBEDDING, source, places.layers[source].positions, width, **table))
        elif function is torch.lstm and len(args) == 8:
            self._lstm(x, result, *args)
        else:
            return False
        return True

    def _filter(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        calls.check_linear(weight, bias)
        places, tensors = self.places, self._claim(weight=weight, bias=bias)
        channels = places.channels(x)
        flattened = x.dim() == 2 and x.shape[1] > channels
        source = places.source(x.unflatten(1, (channels, -1)).mT if flattened else x)
        line = 1, places.layers[source].positions
        shape = window(line, line, (1, 1)) if flattened else window(line, (1, 1), line)
        return places.add(Kind.FILTER, source, shape["result"][1], len(weight), window=shape, tensors=tensors)

    def _lstm(
        self, x: Tensor, result: tuple[Tensor, ...], state: list[Tensor], weights: list[Tensor], *how: Any
    ) -> None:
        has_bias, depth, dropout, _, both_ways, batch_first = how
        width, each = state[1].shape[-1], 4 if has_bias else 2
        if dropout or both_ways or len(weights) != depth * each or any(s.any() or s.requires_grad for s in state):
            raise Unfit("its LSTM has dropout, two directions, a projection or an initial state")
        x, lasts = x if batch_first else x.transpose(0, 1), []
        if width % STRIP or x.dim() != 3 or len(x) != self.places.rows:
            raise Unfit(f"its LSTM's width is not a multiple of {STRIP}, or it does not run along each row")
        for first in range(0, len(weights), each):
            inner, recurrent, inner_bias, recurrent_bias = [*weights[first : first + each], None, None][:4]
            assert inner is not None
            self._filter(x, inner, inner_bias)
            gates = self.places.layers[-1]
            own = {"window": gates.window, "tensors": self._claim(weight=recurrent, bias=recurrent_bias)}
            x = self.places.add(Kind.RECURRENCE, len(self.places.layers) - 1, gates.positions, width, **own)
            lasts.append(x[:, -1])
        self.places.put(result[0], x if batch_first else x.transpose(0, 1))
        self.places.put(result[1], torch.stack(lasts))


def _is_mean_of_planes(function: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    if x.dim() != 4:
        return False
    if function in (Tensor.mean, torch.mean):
        dimensions = calls.named(("dim",), args, kwargs).get("dim")
        return isinstance(dimensions, tuple | list) and {each % 4 for each in dimensions} == {2, 3}
    if function is functional.avg_pool2d:
        given = calls.named(
            ("kernel_size", "stride", "padding", "ceil_mode", "with_padding", "divisor_override"), args, kwargs
        )
        pool = calls.pooling_geometry(given)
        return pool["kernel_size"] == list(x.shape[2:]) and not (any(pool["padding"]) or given.get("divisor_override"))
    return function is functional.adaptive_avg_pool2d and math.prod(result.shape[2:]) == 1


def trace(template: nn.Module, x: Tensor) -> Graph:
    """The module's layers on this batch."""
    module = copy_module(template, share=True).train()
    recorder = _Recorder(module, x)
    with torch.enable_grad(), recorder:
        outputs = module(x)
    places = recorder.places
    if not isinstance(outputs, Tensor) or outputs not in places or outputs.shape[:1] != x.shape[:1]:
        raise Unfit("its output is not that of a layer")
    found = places.of(outputs)
    second = found.dim() > 2 and places.is_whole(found.movedim(1, -1))
    last = places.source(found.movedim(1, -1) if second else found.reshape(len(x), -1, places.channels(found)))
    return Graph(simplified(places.layers, last), tuple(outputs.shape[1:]), second, recorder.counters)
