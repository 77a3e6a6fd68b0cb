"""Between a module and the tensors of its model file. Large frozen parameters are copied only for a result's module."""

import torch
from torch import Tensor, nn

from fedkeel.core.layout import Layout
from fedkeel.core.model import Model
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.copies import HALF, cast, copy_module, held_once


def weights_of(template: nn.Module, layout: Layout, model: Model) -> dict[str, Tensor]:
    """The tensors of a model file, on the CPU, with one name for each tied weight."""
    tensors: dict[str, Tensor] = dict(template.named_buffers()) | dict(template.named_parameters())
    current = {id(tensors[name]): buffer for name, buffer in model.buffers.items()}
    trained = zip(layout.names, layout.split(model.x), strict=True)
    current |= {id(template.get_parameter(name)): value for name, value in trained}
    # A file cannot take two tensors in the same memory, so only one of those is shared.
    shared = {parameter.data_ptr(): key for key, parameter in held_once(template).items()}.values()
    weights = {}
    seen = set()
    for name, tensor in template.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            value = current.get(id(tensor), tensor).detach()
            weights[name] = value.to("cpu", copy=id(tensor) not in shared, memory_format=torch.contiguous_format)
    return weights


def with_weights(module: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """A copy of `module` on the CPU, in evaluation mode, that holds the tensors of a model file."""
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in weights.values()) else torch.float32
    copied = copy_module(module, share=False)
    halves = [(p, weights[name]) for name, p in copied.named_parameters() if name in weights]
    halves = [(parameter, saved) for parameter, saved in halves if saved.dtype in HALF and not parameter.requires_grad]
    for parameter, saved in halves:
        parameter.data = parameter.data.to(saved.dtype)
    cast(copied, dtype, torch.device("cpu"), (parameter for parameter, _ in halves))
    own = copied.state_dict(keep_vars=True)
    by_identity = {id(own[name]): tensor for name, tensor in weights.items() if name in own}
    # Loading writes in place, and the memory of these is still the original's.
    for key, parameter in held_once(copied).items():
        if key in by_identity and by_identity[key].shape == parameter.shape:
            parameter.data = torch.empty_like(parameter)
    # A file has one name for each tied weight, and a module asks for all of them.
    complete = {
        name: by_identity.get(id(t), t) for name, t in own.items() if id(t) in by_identity or not isinstance(t, Tensor)
    }
    with blame(ModelError, "The saved weights do not fit this model"):
        # They are those of training mode. Some adapters are merged into other weights for evaluation.
        copied.train().load_state_dict(weights | complete)
        return copied.eval()
