"""The layers of a stack, for k clients at once. Activations are `[clients, batch, ...]`.

Convolution and pooling treat the clients as groups of channels, in channels-last memory. What they
return is a view of that memory, so consecutive image layers copy nothing.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core.arrays import Keys
from fedkeel.kernels import dropout
from fedkeel.kernels.stack.trace import Link
from fedkeel.kernels.stack.weights import Weight, front

aten = torch.ops.aten


def _grouped(images: Tensor) -> Tensor:
    """`[k, batch, C, H, W]` as `[batch, k C, H, W]`."""
    return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def _by_client(grouped: Tensor, clients: int) -> Tensor:
    return torch.unflatten(grouped, 1, (clients, -1)).transpose(0, 1)


class Layer(ABC):
    """It keeps what the backward pass needs from the last forward pass."""

    @abstractmethod
    def forward(self, inputs: Tensor, step: int) -> Tensor: ...

    @abstractmethod
    def backward(self, deltas: Tensor) -> Tensor:
        """The gradient in the inputs."""

    def learn(self, deltas: Tensor, gradients: dict[str, Tensor | None]) -> None:
        """Step the layer's parameters or leave their gradients by name. It runs after `backward`."""
        return


class Linear(Layer):
    def __init__(self, link: Link, weight: Weight, bias: Tensor | None) -> None:
        self._link, self._weight = link, weight
        self._bias = None if bias is None else bias.unsqueeze(1)

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        self._inputs = inputs
        outputs = self._weight.forward(inputs)
        return outputs if self._bias is None else outputs.add_(front(self._bias, inputs))

    def backward(self, deltas: Tensor) -> Tensor:
        return self._weight.backward(deltas)

    def learn(self, deltas: Tensor, gradients: dict[str, Tensor | None]) -> None:
        gradients[str(self._link.weight)] = self._weight.learn(self._inputs, deltas)
        if self._link.bias is not None:
            gradients[self._link.bias] = deltas.sum(1)


class Convolution(Layer):
    def __init__(self, link: Link, weight: Tensor, bias: Tensor | None, trains: bool) -> None:
        self._link, self._weight, self._bias, self._trains = link, weight, bias, trains
        self._geometry = [link.kwargs[key] for key in ("stride", "padding", "dilation")] + [False, [0, 0]]

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        n = len(inputs)
        self._inputs, self._filters = _grouped(inputs), front(self._weight, inputs).flatten(0, 1)
        self._groups = n * self._link.kwargs["groups"]
        bias = None if self._bias is None else front(self._bias, inputs).flatten()
        return _by_client(torch.convolution(self._inputs, self._filters, bias, *self._geometry, self._groups), n)  # type: ignore[call-arg]

    def _gradients(self, deltas: Tensor, wanted: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
        images = _grouped(deltas), self._inputs
        # With channels last, PyTorch 2.13 writes past its memory for a strided 1x1 filter over a few channels.
        if self._filters.shape[2:] == (1, 1) and max(self._link.kwargs["stride"]) > 1:
            images = images[0].contiguous(), images[1].contiguous()
        operands = *images, self._filters, [len(self._filters)]
        return aten.convolution_backward.default(*operands, *self._geometry, self._groups, wanted)  # type: ignore[no-any-return]

    def backward(self, deltas: Tensor) -> Tensor:
        return _by_client(self._gradients(deltas, [True, False, False])[0], len(deltas))

    def learn(self, deltas: Tensor, gradients: dict[str, Tensor | None]) -> None:
        if self._trains:
            _, weight, bias = self._gradients(deltas, [False, True, self._bias is not None])
            gradients[str(self._link.weight)] = weight.unflatten(0, (len(deltas), -1))
            if self._link.bias is not None:
                gradients[self._link.bias] = bias.view(len(deltas), -1)


class Relu(Layer):
    def forward(self, inputs: Tensor, step: int) -> Tensor:
        self._outputs = inputs.relu()
        return self._outputs

    def backward(self, deltas: Tensor) -> Tensor:
        return aten.threshold_backward.default(deltas, self._outputs, 0)  # type: ignore[no-any-return]


class MaxPool(Layer):
    def __init__(self, link: Link) -> None:
        self._geometry = list(link.kwargs.values())

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        self._inputs = _grouped(inputs)
        outputs, self._winners = functional.max_pool2d_with_indices(self._inputs, *self._geometry)
        return _by_client(outputs, len(inputs))

    def backward(self, deltas: Tensor) -> Tensor:
        backward = aten.max_pool2d_with_indices_backward.default
        return _by_client(backward(_grouped(deltas), self._inputs, *self._geometry, self._winners), len(deltas))


class Reshape(Layer):
    def __init__(self, link: Link) -> None:
        self._shape = link.shape

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        self._input_shape = inputs.shape
        return inputs.reshape(*inputs.shape[:2], *self._shape).contiguous()

    def backward(self, deltas: Tensor) -> Tensor:
        return deltas.reshape(self._input_shape)


class Dropout(Layer):
    def __init__(self, link: Link, keys: Keys, call: int) -> None:
        self._link, self._keys, self._call = link, keys, call

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        assert self._link.function is not None
        shape = dropout.mask_shape(self._link.function, inputs.shape[1:])
        self._mask = dropout.masks(self._keys[: len(inputs)], step, self._call, shape, self._link.kwargs["p"], inputs)
        return inputs * self._mask

    def backward(self, deltas: Tensor) -> Tensor:
        return deltas * self._mask


class Differentiated(Layer):
    """A rarer layer without parameters, which acts on each number or channel alone. Autograd handles it."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        link = self._link
        assert link.function is not None
        with torch.enable_grad():
            self._inputs = inputs.detach().requires_grad_()
            if link.kind == "by_channel":
                outputs = _by_client(link.function(_grouped(self._inputs), *link.args, **link.kwargs), len(inputs))
            else:
                outputs = link.function(self._inputs, *link.args, **link.kwargs)
        self._outputs = outputs
        return outputs.detach()

    def backward(self, deltas: Tensor) -> Tensor:
        return torch.autograd.grad(self._outputs, self._inputs, deltas)[0]


def without_parameters(link: Link, keys: Keys, earlier_dropouts: int) -> Layer:
    match link.kind:
        case "relu":
            return Relu()
        case "max_pool":
            return MaxPool(link)
        case "reshape":
            return Reshape(link)
        case "dropout":
            return Dropout(link, keys, earlier_dropouts)
        case _:
            return Differentiated(link)
