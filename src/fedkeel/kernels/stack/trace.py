"""Finding a chain of known layers in a module, whatever its class, by watching one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedkeel.kernels import calls
from fedkeel.kernels.copies import copy_module
from fedkeel.kernels.dropout import DROPOUTS
from fedkeel.kernels.kernel import Unfit

_POINTWISE = {
    *(functional.leaky_relu, functional.gelu, functional.silu, functional.elu, functional.selu),
    *(functional.softplus, functional.hardtanh, functional.relu6, functional.hardswish, functional.mish),
    *(torch.tanh, torch.sigmoid, Tensor.tanh, Tensor.sigmoid),
    *(Tensor.mul, Tensor.div, Tensor.add, Tensor.sub, torch.mul, torch.div, torch.add, torch.sub),
}
_BY_CHANNEL = {functional.avg_pool2d, functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d}
_SOFTMAXES = {functional.log_softmax, functional.softmax, torch.log_softmax, torch.softmax}


@dataclass(frozen=True)
class Link:
    """One layer of the chain.

    Attributes:
        shape: Of its output, for one row.
        weight: The name of a parameter, as is `bias`.
        function: For a layer without parameters, what was called; `args` and `kwargs` follow the input.
    """

    kind: str
    shape: tuple[int, ...]
    weight: str | None = None
    bias: str | None = None
    function: Callable[..., Tensor] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


class _Recorder(TorchFunctionMode):
    def __init__(self, x: Tensor, parameter_names: dict[int, str]) -> None:
        super().__init__()
        self.current, self.links = x, list[Link]()
        self._rows, self._unused = len(x), parameter_names
        self._shared = set(parameter_names)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", str(function))
        result = function(*args, **kwargs)
        if name in calls.QUERIES and not isinstance(result, Tensor):
            return result
        if not args or args[0] is not self.current or not isinstance(result, Tensor):
            raise Unfit(f"its call to {name} is not a step in one chain of layers")
        if not torch.is_grad_enabled():
            raise Unfit("part of it defines its own gradient, or has none")
        if self.current.shape[:1] != (self._rows,):
            raise Unfit("it goes on after it has squeezed the batch away")
        if self._rows == 1 and function in calls.RESHAPES and result.shape[:1] != (1,):
            self.links.append(Link("reshape", tuple(result.shape)))
            self.current = result
            return result
        if result.dim() == 0 or len(result) != self._rows:
            raise Unfit(f"its call to {name} mixes the rows of a batch")
        if link := self._link(function, name, args[1:], kwargs, result):
            self.links.append(link)
        self.current = result
        return result

    def _link(
        self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
    ) -> Link | None:
        shape, dimensions = tuple(result.shape[1:]), self.current.dim()
        if function is functional.linear and dimensions == 2:
            given = calls.named(("weight", "bias"), args, kwargs)
            calls.check_linear(given["weight"], given.get("bias"))
            return Link("linear", shape, self._claim(given["weight"]), self._claim(given.get("bias")))
        if function is functional.conv2d and dimensions == 4:
            given = calls.named(("weight", "bias", "stride", "padding", "dilation", "groups"), args, kwargs)
            weight, bias = given.pop("weight"), given.pop("bias", None)
            geometry = calls.convolution_geometry(given, weight)
            return Link("conv", shape, self._claim(weight), self._claim(bias), kwargs=geometry)
        if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            raise Unfit(f"it calls {name}, which has no tuned form")
        if function in calls.RESHAPES and result.dtype == self.current.dtype:
            return Link("reshape", shape)
        if function in calls.CASTS and result is self.current:
            return None
        if function in DROPOUTS:
            active = kwargs["training"] and kwargs["p"] > 0
            return Link("dropout", shape, function=function, kwargs={"p": kwargs["p"]}) if active else None
        if function in calls.RELUS:
            return Link("relu", shape)
        if function in (functional.max_pool2d, torch.max_pool2d) and dimensions == 4:
            given = calls.named(("kernel_size", "stride", "padding", "dilation", "ceil_mode"), args, kwargs)
            return Link("max_pool", shape, kwargs=calls.pooling_geometry(given))
        if "inplace" in kwargs:
            kwargs = kwargs | {"inplace": False}
        if function in _POINTWISE:
            return Link("pointwise", shape, function=function, args=args, kwargs=kwargs)
        if function in _BY_CHANNEL and dimensions == 4:
            return Link("by_channel", shape, function=function, args=args, kwargs=kwargs)
        if function in _SOFTMAXES and dimensions == 2 and calls.named(("dim",), args, kwargs)["dim"] in (1, -1):
            return Link("pointwise", shape, function=function, args=(-1,))
        raise Unfit(f"it calls {name}, which has no tuned form")

    def _claim(self, parameter: Tensor | None) -> str | None:
        """A layer steps during the backward pass, which is right only if no other layer shares its weights."""
        if parameter is None:
            return None
        if id(parameter) not in self._unused:
            tied = id(parameter) in self._shared
            raise Unfit("two layers share a parameter" if tied else "a layer's weights are not parameters")
        return self._unused.pop(id(parameter))


def trace(template: nn.Module, x: Tensor) -> list[Link]:
    """The module's layers in order, on this batch."""
    if not x.is_floating_point():
        raise Unfit("its inputs are integers")
    module = copy_module(template, share=True).train()
    recorder = _Recorder(x, {id(parameter): name for name, parameter in module.named_parameters()})
    with torch.enable_grad(), recorder:
        outputs = module(x)
    if outputs is not recorder.current:
        raise Unfit("its output is not that of its last layer")
    links = recorder.links
    for i in range(len(links) - 1):
        if (links[i].kind, links[i + 1].kind) == ("relu", "max_pool"):
            # The two commute, and pooling first leaves a quarter of the numbers to rectify.
            links[i], links[i + 1] = links[i + 1], Link("relu", links[i + 1].shape)
    return links
