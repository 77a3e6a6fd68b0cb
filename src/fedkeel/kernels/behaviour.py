"""What a module does when it runs, besides turning inputs into outputs. It is found by watching a copy take a step.

A tuned kernel skips the module's Python, or runs it once for many clients. So it needs proof that nothing else happens:
no hooks, no change to a parameter or an attribute, and no code that could make one on a branch that was not taken.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils import _pytree as pytree

from fedkeel.core import streams
from fedkeel.core.dispatch import Operation, OperationLog, WriteWatch, memory_of
from fedkeel.core.python_calls import Call, is_trusted
from fedkeel.core.python_state import digest, is_immutable, outside_data
from fedkeel.core.randomness import Randomness, Watched, watch
from fedkeel.errors import ModelError
from fedkeel.kernels.copies import copy_module, sparing_the_original
from fedkeel.kernels.dropout import KeyedStep
from fedkeel.kernels.losses import Loss

_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_NOT_STATE = {"training", "_flat_weight_refs", *(f"_{kind}" for kind in _HOOKS)}
_READS_VALUES = {"numpy", "tolist", "asarray"}
"""These hand a tensor's values to Python without an operation."""

_COPIES = {torch.ops.aten.clone.default, torch.ops.aten._unsafe_view.default}
"""Whether a reshape needs one depends on the size of the batch."""

_MOST_CALLS_COMPARED = 64


@dataclass(frozen=True)
class Behaviour:
    """In training or in evaluation, at one size of batch.

    Attributes:
        side_effect: Why a copy of the module may not serve one client after another, in words.
        reads_values: Its Python sees the values of tensors, so other rows may lead it elsewhere.
        branches: The user's code has branches or loops, so other sizes of batch may lead it elsewhere.
        own_code: Some code of the user's ran, and not just PyTorch's layers.
        attribute: One that it changed, which is neither a parameter nor a buffer.
        written: The parameters that it changed.
        shares_state: It may change things outside the module, so two threads must not run it at once.
        carried: Such a thing that one step leaves to the next, and so one client to another.
        has_batch_norm: A last batch of one row is then merged with the batch before it.
        recomputes: Its backward pass runs layers again, as activation checkpointing does.
        has_special_embedding: It has one with options that `vmap` would apply to only the first client.
    """

    side_effect: str | None = None
    randomness: Randomness = Randomness.NONE
    reads_values: bool = False
    branches: bool = False
    own_code: bool = False
    attribute: str | None = None
    written: frozenset[str] = frozenset()
    shares_state: bool = False
    carried: str | None = None
    has_dropout: bool = False
    has_batch_norm: bool = False
    recomputes: bool = False
    has_special_embedding: bool = False
    operations: frozenset[Operation] = frozenset()

    @property
    def is_known(self) -> bool:
        """Whether every step at this size does just what the watched one did, and leaves nothing behind."""
        return self.side_effect is None and not self.reads_values

    @property
    def obstacle(self) -> str | None:
        """Why only the plain loop can train it, if that is so."""
        reasons = {
            "it draws random numbers other than plain dropout masks": self.randomness is not Randomness.NONE,
            "it recomputes layers in its backward pass": self.recomputes,
            "an embedding has padding_idx, max_norm or scale_grad_by_freq": self.has_special_embedding,
        }
        return next((reason for reason, applies in reasons.items() if applies), self.side_effect)


def unknown(module: nn.Module, reason: str) -> Behaviour:
    """For a module that could not be watched, so that anything is allowed for."""
    has_batch_norm = any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in module.modules())
    return Behaviour(reason, Randomness.GLOBAL, shares_state=True, has_batch_norm=has_batch_norm, recomputes=True)


@dataclass
class Step:
    """One step of a copy, and what it left.

    Attributes:
        gives_rows: For each leaf of the outputs, whether it has an entry for each row.
        activation_bytes: About what the step holds for each row: the outputs of all its layers.
        signature: The loss, and the norms of its gradient and of its change to the buffers. They tell this model and
            loss from others that have the same weights.
        differentiated: The parameters that got a gradient.
    """

    behaviour: Behaviour = field(default_factory=Behaviour)
    gives_rows: list[bool] = field(default_factory=list)
    activation_bytes: int = 0
    signature: list[float] = field(default_factory=list)
    differentiated: frozenset[str] = frozenset()


def with_batch_dimension(outputs: Any, rows: int) -> Any:
    """Many modules end in `.squeeze()`, which for a batch of one row removes the batch too."""
    squeezed = rows == 1 and isinstance(outputs, Tensor) and outputs.shape[:1] != (1,)
    return outputs.unsqueeze(0) if squeezed else outputs


def _hooks(module: nn.Module) -> list[Callable[..., Any]]:
    tables = [getattr(all_modules, f"_global_{kind}") for kind in _HOOKS]
    tables += [getattr(part, f"_{kind}") for part in module.modules() for kind in _HOOKS]
    tables += [table for p in module.parameters() for table in (p._backward_hooks, p._post_accumulate_grad_hooks)]
    return [getattr(hook, "hook", hook) for table in tables if table for hook in table.values()]


def _attributes(module: nn.Module, known: dict[int, str]) -> dict[str, bytes | None]:
    """A digest of each attribute of each layer. Tensors and layers that are `known` count only by identity."""
    found: dict[str, bytes | None] = {}
    for path, part in module.named_modules():
        attributes = {key: value for key, value in vars(part).items() if key not in _NOT_STATE}
        for table in ("_parameters", "_buffers", "_modules"):
            attributes |= attributes.pop(table)
        for key, value in attributes.items():
            is_plain = is_immutable(value) or (isinstance(value, dict | set) and not value)
            found[f"{path}.{key}".lstrip(".")] = repr(value).encode() if is_plain else digest(value, known)
    return found


def _parameters_behind(loss: Tensor) -> set[int]:
    """The ids of all parameters that the loss was computed from."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in seen)
    return {id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter)}


def _output_bytes(module: nn.Module, stack: ExitStack) -> list[int]:
    """A list that fills with the bytes of each new tensor that an innermost layer gives."""
    sizes: list[int] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> None:
        for output in outputs if isinstance(outputs, tuple) else [outputs]:
            if isinstance(output, Tensor) and not any(output is given or output._base is given for given in inputs):
                sizes.append(output.numel() * output.element_size())

    for layer in module.modules():
        if next(layer.children(), None) is None:
            stack.enter_context(layer.register_forward_hook(note))
    return sizes


class _Copy:
    """A new copy of the template, and how it was before it ran."""

    def __init__(self, template: nn.Module) -> None:
        self.module, self._template = copy_module(template, share=False), template
        self.parameters, self._buffers = dict(self.module.named_parameters()), dict(self.module.named_buffers())
        # Holding the memory keeps its address from being used again.
        self._memory = {name: tensor.data for name, tensor in (self.parameters | self._buffers).items()}
        parts = self.parameters | self._buffers | dict(self.module.named_modules())
        self._parts, self._known = parts, {id(part): name for name, part in parts.items()}
        self._attributes = _attributes(self.module, self._known)
        self._trains = {name: parameter.requires_grad for name, parameter in self.parameters.items()}
        self.written: set[str] = set()

    def changes(self) -> tuple[str | None, str | None]:
        """The first of them in words, and an attribute that changed and is no parameter or buffer."""
        now = _attributes(self.module, self._known)
        changed = [key for key in self._attributes | now if self._attributes.get(key, b"") != now.get(key, b"")]
        changed += [name for name, memory in self._memory.items() if memory_of(self._parts[name]) != memory_of(memory)]
        self.written |= self.parameters.keys() & {*changed}
        changed += sorted(self.written)
        changed += [f"{n}.requires_grad" for n, p in self.parameters.items() if p.requires_grad != self._trains[n]]
        hidden = [key for key, found in now.items() if found is None]
        attribute = next((key for key in changed if key not in self._memory), None)
        if changed:
            return f"it changes {changed[0]} as it runs", attribute
        return f"the state of {hidden[0]} cannot be seen" if hidden else None, None

    def signature(self, loss: Tensor) -> list[float]:
        gradients = [p.grad.to_dense() for p in self.parameters.values() if p.grad is not None]
        before, after = dict(self._template.named_buffers()), dict(self.module.named_buffers())
        for name in self.written:
            if not self._trains[name]:
                before[name], after[name] = self._template.get_parameter(name), self.module.get_parameter(name)
        pairs = [(after[name], old) for name, old in before.items() if name in after and old.is_floating_point()]
        changes = [(new - old).nan_to_num() for new, old in pairs if new.shape == old.shape]
        norms = [math.hypot(*(float(t.detach().norm()) for t in each)) for each in (gradients, changes)]
        return [float(loss.detach()), *norms]


def _take_step(template: nn.Module, loss: Loss, x: Tensor, y: Any, training: bool, gives_rows: bool) -> Step:
    copied = _Copy(template)
    module, log, recomputed, inputs = copied.module, OperationLog(), list[bool](), x.clone()
    with ExitStack() as stack:
        for context in sparing_the_original(module), WriteWatch(copied.parameters, copied.written.add), log:
            stack.enter_context(context)
        stack.enter_context(torch.set_grad_enabled(training))
        module.train(training)
        sizes = _output_bytes(module, stack)
        with KeyedStep(streams.derive(0), 0) as mode:
            outputs = module(inputs)
            outputs = with_batch_dimension(outputs, len(x)) if gives_rows else outputs
            value = loss(outputs, pytree.tree_map(torch.clone, y))
        activation_bytes = sum(sizes) // len(x)
        if training and _parameters_behind(value) - {
            id(p) for p in (*copied.parameters.values(), *module.parameters())
        }:
            raise ModelError(
                "The loss uses parameters that are not being trained: its own, or those of the module that was "
                "passed in, of which each client trains a copy. Have the module return a penalty on its weights "
                "among its outputs, or use local.weight_decay."
            )
        if training and value.requires_grad:
            for part in module.modules():
                stack.enter_context(part.register_forward_pre_hook(lambda *_: recomputed.append(True)))
            value.backward()
    change, attribute = copied.changes()
    behaviour = Behaviour(
        side_effect=change,
        # A recomputed dropout finds its mask again only in the process's generator.
        randomness=Randomness.GLOBAL if recomputed and mode.dropout_calls else Randomness.NONE,
        reads_values=log.reads_values,
        attribute=attribute,
        written=frozenset(copied.written),
        has_dropout=bool(mode.dropout_calls),
        has_batch_norm=mode.saw_batch_norm,
        recomputes=bool(recomputed),
        has_special_embedding=mode.saw_special_embedding,
        operations=frozenset(each for each in log.operations if not (each.is_view or each in _COPIES)),
    )
    leading = [isinstance(leaf, Tensor) and leaf.shape[:1] == x.shape[:1] for leaf in pytree.tree_leaves(outputs)]
    differentiated = frozenset(name for name, p in copied.parameters.items() if p.grad is not None)
    return Step(behaviour, leading, activation_bytes, copied.signature(value), differentiated)


_Outside = dict[tuple[Any, int, str], bytes | None]
"""The digest of each outside variable as a function was entered: by its code, the number of the call, and its name."""


def _changed(before: _Outside, after: _Outside) -> Iterator[tuple[Any, str]]:
    return ((code, name) for (code, number, name), old in before.items() if after.get((code, number, name), old) != old)


def _outside_state(
    step: Callable[[Tensor, Any], Step], loss: Loss, x: Tensor, y: Any, first: Watched[Step], hooks: list[Any]
) -> tuple[str | None, str | None]:
    """Something outside the module that a step changes, and something that it leaves to the next step.

    The same step is taken after one on other rows, and then after itself.
    """
    own_calls = [call for call in first.calls if not call.in_library]
    data = [*loss.state, *(value for call in own_calls for value in outside_data(call).values())]
    if all(map(is_immutable, data)) and not any(call.bytecode.assigned for call in own_calls):
        return None, None

    def entered(x: Tensor, y: Any) -> tuple[_Outside, float]:
        found: _Outside = {(None, 0, "the loss's own state"): digest(loss.state)}
        counts = Counter[Any]()

        def note(call: Call) -> None:
            counts[call.code] += 1
            if not call.in_library and (number := counts[call.code]) <= _MOST_CALLS_COMPARED:
                found.update({(call.code, number, name): digest(data) for name, data in outside_data(call).items()})

        return found, watch(lambda: step(x, y), 0, x.device, note).result.signature[0]

    others = torch.arange(len(x) + 2) // 2 % len(x)
    watch(lambda: step(x[others], pytree.tree_map(lambda part: part[others], y)), 0, x.device)
    (after_others, one_loss), (after_itself, other_loss) = entered(x, y), entered(x, y)
    if (shared := next(_changed(after_others, after_itself), None)) is None:
        hidden = (name for (_, _, name), found in after_itself.items() if found is None)
        return next(hidden, None), None
    if one_loss != other_loss and not (math.isnan(one_loss) and math.isnan(other_loss)):
        return shared[1], shared[1]
    # What is only logged, as by a hook that counts its calls, does not come back into the result.
    logs = {call.code: call.bytecode.logs for call in own_calls}
    hook_codes = {getattr(hook, "__code__", None) for hook in hooks} - {None}
    growing = _changed(after_itself, entered(x, y)[0])
    read = (name for code, name in growing if code not in hook_codes and name not in logs.get(code, ()))
    return shared[1], next(read, None)


def watch_step(template: nn.Module, loss: Loss, x: Tensor, y: Any, training: bool, gives_rows: bool = False) -> Step:
    """`template` is left as it was. `gives_rows` says that its outputs are usually a tensor with the rows first."""

    def step(x: Tensor, y: Any) -> Step:
        return _take_step(template, loss, x, y, training, gives_rows)

    watched, hooks = watch(lambda: step(x, y), 0, x.device), _hooks(template)
    found, calls = watched.result.behaviour, watched.calls
    shared, carried = _outside_state(step, loss, x, y, watched, hooks)
    reasons = ["it has hooks" if hooks else None, found.side_effect, shared and f"it may change {shared} as it runs"]
    # Layers that stay in evaluation mode are commonly arranged by assignments in `train`, whose effect was seen.
    reasons += [call.side_effect for call in calls if call.code.co_name not in ("train", "eval")]
    behaviour = replace(
        found,
        side_effect=next(filter(None, reasons), None),
        randomness=max(found.randomness, watched.randomness),
        reads_values=found.reads_values or any(_READS_VALUES & {*call.code.co_names} for call in calls),
        branches=any(call.bytecode.branches for call in calls),
        own_code=bool(calls),
        shares_state=shared is not None or not all(is_trusted(getattr(hook, "__module__", None)) for hook in hooks),
        carried=carried,
    )
    return replace(watched.result, behaviour=behaviour)
