"""The layers of a stack, for k clients at once. Activations are `[clients, batch, ...]`.

Convolution and pooling treat the clients as groups of channels, in channels-last memory. What they
return is a view of that memory, so consecutive image layers copy nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn import functional

from fedkeel.core.arrays import Keys
from fedkeel.kernels import dropout
from fedkeel.kernels.stack.weights import Weight, front
from fedkeel.kernels.trace import Node

aten = torch.ops.aten


def _grouped(images: Tensor) -> Tensor:
    """`[k, batch, C, H, W]` as `[batch, k C, H, W]`."""
    return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def _by_client(grouped: Tensor, clients: int) -> Tensor:
    return torch.unflatten(grouped, 1, (clients, -1)).transpose(0, 1)


class Layer(ABC):
    """A layer for k clients. It keeps what the backward pass needs from the last forward pass."""

    @abstractmethod
    def forward(self, inputs: Tensor, step: int) -> Tensor: ...

    @abstractmethod
    def backward(self, deltas: Tensor) -> Tensor:
        """The gradient in the inputs."""

    def learn(self, deltas: Tensor, gradients: dict[str, Tensor | None]) -> None:
        """Step the layer's parameters or leave their gradients by name. It runs after `backward`."""
        return


class Dense(Layer):
    def __init__(self, node: Node, weight: Weight, bias: Tensor | None) -> None:
        self._names = node.weights
        self._weight = weight
        self._bias = None if bias is None else bias.unsqueeze(1)

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        self._inputs = inputs
        outputs = self._weight.forward(inputs)
        return outputs if self._bias is None else outputs.add_(front(self._bias, inputs))

    def backward(self, deltas: Tensor) -> Tensor:
        return self._weight.backward(deltas)

    def learn(self, deltas: Tensor, gradients: dict[str, Tensor | None]) -> None:
        gradients[self._names["weight"]] = self._weight.learn(self._inputs, deltas)
        if self._bias is not None:
            gradients[self._names["bias"]] = deltas.sum(1)


class Convolution(Layer):
    def __init__(self, node: Node, weight: Tensor, bias: Tensor | None, trains: bool) -> None:
        self._node = node
        self._weight, self._bias = weight, bias
        self._trains = trains
        self._geometry = [node.options[key] for key in ("stride", "padding", "dilation")] + [False, [0, 0]]

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        n = len(inputs)
        self._inputs = _grouped(inputs)
        self._filters = front(self._weight, inputs).flatten(0, 1)
        self._groups = n * self._node.options["groups"]
        bias = None if self._bias is None else front(self._bias, inputs).flatten()
        return _by_client(torch.convolution(self._inputs, self._filters, bias, *self._geometry, self._groups), n)  # type: ignore[call-arg]

    def _gradients(self, deltas: Tensor, wanted: list[bool]) -> tuple[Tensor, Tensor, Tensor]:
        images = _grouped(deltas), self._inputs
        # With channels last, PyTorch 2.13 writes past its memory for a strided 1x1 filter over a few channels.
        if self._filters.shape[2:] == (1, 1) and max(self._node.options["stride"]) > 1:
            images = images[0].contiguous(), images[1].contiguous()
        operands = *images, self._filters, [len(self._filters)]
        return aten.convolution_backward.default(*operands, *self._geometry, self._groups, wanted)  # type: ignore[no-any-return]

    def backward(self, deltas: Tensor) -> Tensor:
        return _by_client(self._gradients(deltas, [True, False, False])[0], len(deltas))

    def learn(self, deltas: Tensor, gradients: dict[str, Tensor | None]) -> None:
        if self._trains:
            _, weight, bias = self._gradients(deltas, [False, True, self._bias is not None])
            gradients[self._node.weights["weight"]] = weight.unflatten(0, (len(deltas), -1))
            if self._bias is not None:
                gradients[self._node.weights["bias"]] = bias.view(len(deltas), -1)


class Relu(Layer):
    def forward(self, inputs: Tensor, step: int) -> Tensor:
        self._outputs = inputs.relu()
        return self._outputs

    def backward(self, deltas: Tensor) -> Tensor:
        return aten.threshold_backward.default(deltas, self._outputs, 0)  # type: ignore[no-any-return]


class MaxPool(Layer):
    def __init__(self, node: Node) -> None:
        self._geometry = list(node.options.values())

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        self._inputs = _grouped(inputs)
        outputs, self._winners = functional.max_pool2d_with_indices(self._inputs, *self._geometry)
        return _by_client(outputs, len(inputs))

    def backward(self, deltas: Tensor) -> Tensor:
        backward = aten.max_pool2d_with_indices_backward.default
        return _by_client(backward(_grouped(deltas), self._inputs, *self._geometry, self._winners), len(deltas))


class Reshape(Layer):
    def __init__(self, node: Node) -> None:
        self._shape = node.shape

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        self._input_shape = inputs.shape
        return inputs.reshape(*inputs.shape[:2], *self._shape).contiguous()

    def backward(self, deltas: Tensor) -> Tensor:
        return deltas.reshape(self._input_shape)


class Dropout(Layer):
    def __init__(self, node: Node, keys: Keys, earlier_dropouts: int) -> None:
        self._function, self._p = node.options["function"], node.options["p"]
        self._keys = keys
        self._call = earlier_dropouts

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        shape = dropout.mask_shape(self._function, inputs.shape[1:])
        self._mask = dropout.masks(self._keys[: len(inputs)], step, self._call, shape, self._p, inputs)
        return inputs * self._mask

    def backward(self, deltas: Tensor) -> Tensor:
        return deltas * self._mask


class Differentiated(Layer):
    """A rarer layer without parameters, which acts on each number or channel alone. Autograd handles it."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def forward(self, inputs: Tensor, step: int) -> Tensor:
        function, args, kwargs = (self._node.options[key] for key in ("function", "args", "kwargs"))
        with torch.enable_grad():
            self._inputs = inputs.detach().requires_grad_()
            if self._node.op == "by_channel":
                self._outputs = _by_client(function(_grouped(self._inputs), *args, **kwargs), len(inputs))
            else:
                self._outputs = function(self._inputs, *args, **kwargs)
        return self._outputs.detach()

    def backward(self, deltas: Tensor) -> Tensor:
        return torch.autograd.grad(self._outputs, self._inputs, deltas)[0]


class LayerStack:
    """A chain's layers for one block of clients, who have these `keys`.

    Args:
        trained: The names of the parameters that need gradients.
        values: Gives a parameter's `[k, ...]` values by its name.
        matrix: Gives the same for a Linear layer's weight, in the form in which it is to be held.
    """

    def __init__(
        self,
        chain: list[Node],
        keys: Keys,
        trained: Collection[str],
        values: Callable[[str], Tensor],
        matrix: Callable[[str], Weight],
    ) -> None:
        self._layers: list[Layer] = []
        self._first_trained = len(chain)
        for position, node in enumerate(chain):
            if trains := any(name in trained for name in node.weights.values()):
                self._first_trained = min(self._first_trained, position)
            bias = values(node.weights["bias"]) if "bias" in node.weights else None
            layer: Layer
            match node.op:
                case "linear":
                    layer = Dense(node, matrix(node.weights["weight"]), bias)
                case "conv":
                    layer = Convolution(node, values(node.weights["weight"]), bias, trains)
                case "relu":
                    layer = Relu()
                case "max_pool":
                    layer = MaxPool(node)
                case "reshape":
                    layer = Reshape(node)
                case "dropout":
                    layer = Dropout(node, keys, sum(isinstance(earlier, Dropout) for earlier in self._layers))
                case _:
                    layer = Differentiated(node)
            self._layers.append(layer)

    def forward(self, activations: Tensor, step: int, first: int = 0) -> Tensor:
        """The outputs, from the inputs of the layer at `first`."""
        for layer in self._layers[first:]:
            activations = layer.forward(activations, step)
        return activations

    def backward(self, deltas: Tensor) -> dict[str, Tensor | None]:
        """From the gradient in the outputs, those in the parameters by name. None for a weight that stepped itself."""
        gradients: dict[str, Tensor | None] = {}
        for position in reversed(range(self._first_trained, len(self._layers))):
            layer = self._layers[position]
            # The layer below needs this layer's weights as they were before the step.
            below = layer.backward(deltas) if position > self._first_trained else deltas
            layer.learn(deltas, gradients)
            deltas = below
        return gradients
