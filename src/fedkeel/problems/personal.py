"""Personal layers: parameters that each client trains with the rest, and keeps."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from fedkeel.core.arrays import Ints
from fedkeel.core.evaluation import Evaluator
from fedkeel.core.layout import Layout
from fedkeel.core.model import Model, ModelInfo
from fedkeel.core.moves import FormedPiece, Moves
from fedkeel.core.options import OptionError
from fedkeel.core.peers import EvaluationSettings, JudgingRows
from fedkeel.core.problem import Problem
from fedkeel.core.state import State
from fedkeel.core.training import LocalResult, Objective, Oracle, PeerEvaluator, Trainer, Work
from fedkeel.core.traits import Traits


def with_personal_layers(whole: Problem, patterns: Sequence[str], traits: Traits, algorithm: str) -> Problem:
    """Algorithms see only the shared parameters. The personal ones are kept as buffers that stay with the client.

    A module's true buffers stay too when all of its parameters are personal. `patterns` are those of
    `model.personal`, and the algorithm's traits may name further layers.
    """
    assert whole.supervised is not None
    full = whole.model
    template = whole.supervised.network.template
    layers = _kept_layers(template, full, traits, algorithm)
    kept = {id(parameter) for name in layers for parameter in template.get_submodule(name).parameters()}
    named = _personal_names(template, full.layout, patterns)
    personal = [name for name in full.layout.names if name in named or id(template.get_parameter(name)) in kept]
    if len(personal) == len(full.layout.names):
        key = "model.personal" if patterns else "algorithm"
        raise OptionError(key, 'leaves nothing to share. For that, use algorithm.name = "local".')
    if not personal:
        return replace(whole, model=replace(full, local_buffers=_owned(full.initial.buffers, layers)))
    values = dict(zip(full.layout.names, full.layout.split(full.initial.x), strict=True))
    layout = Layout.of((name, value) for name, value in values.items() if name not in personal)
    buffers = full.initial.buffers.replace(**{name: values[name].clone() for name in personal})
    owners = {_owner(name) for name in personal} - {_owner(name) for name in layout.names}
    parts = _Parts(full, layout, personal)
    model = replace(
        full,
        layout=layout,
        initial=Model(Layout.join(values[name] for name in layout.names), buffers),
        local_buffers=_owned(buffers, {*owners, *layers}) | {*personal},
        personal=tuple(personal),
        access=full.access and replace(full.access, complete=parts.complete),
        weights=lambda model: full.weights(parts.complete(model)),
        reinitialise=lambda key: parts.shared(full.random_weights(key)[None])[0],
    )
    trainer = _PersonalTrainer(whole.trainer, parts, whole.supervised.training.rule.weight_decay)
    evaluator = Evaluator([whole.evaluator], lambda models: models.map(parts.complete))
    return replace(whole, model=model, trainer=trainer, evaluator=evaluator)


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _owned(names: Iterable[str], layers: Collection[str]) -> frozenset[str]:
    return frozenset(name for name in names if _owner(name) in layers)


def _kept_layers(module: nn.Module, model: ModelInfo, traits: Traits, algorithm: str) -> list[str]:
    """Those that the algorithm keeps at the clients, with the layers inside them."""
    kinds = tuple(kind for kind in traits.personal if isinstance(kind, type))
    tops = [name for name, layer in module.named_modules() if isinstance(layer, kinds)]
    if kinds and not tops:
        raise OptionError("algorithm", f"cannot be {algorithm} here: the model has no layer of the kind that it keeps.")
    if "head" in traits.personal:
        assert model.access is not None and model.access.head is not None
        head = model.access.head
        if not any(parameter.requires_grad for parameter in module.get_submodule(head).parameters()):
            raise OptionError("algorithm.head", f"should name a layer that trains, and {head} is frozen.")
        tops.append(head)
    return [name for top in tops for name, _ in module.get_submodule(top).named_modules(prefix=top)]


def _personal_names(module: nn.Module, layout: Layout, patterns: Sequence[str]) -> list[str]:
    """A pattern may name a parameter, or a module and so all of its parameters. A tied one goes by any of its names."""
    aliases = defaultdict(list)
    for alias, parameter in module.named_parameters(remove_duplicate=False):
        aliases[id(parameter)].append(alias)

    def matches(name: str, pattern: str) -> bool:
        known_as = aliases[id(module.get_parameter(name))]
        return any(fnmatchcase(alias, pattern) or fnmatchcase(alias, f"{pattern}.*") for alias in known_as)

    for pattern in patterns:
        if not any(matches(name, pattern) for name in layout.names):
            shown = ", ".join(
                layout.names if len(layout.names) <= 12 else (*layout.names[:4], "...", *layout.names[-6:])
            )
            raise OptionError("model.personal", f"has {pattern!r}, which matches no trainable parameter of: {shown}.")
    return [name for name in layout.names if any(matches(name, pattern) for pattern in patterns)]


@dataclass(frozen=True)
class _Parts:
    """Converts between the `whole` model's vector, and the shared parameters in `layout` with the `personal` ones."""

    whole: ModelInfo
    layout: Layout
    personal: list[str]

    def widened(self, shared: Tensor, narrow: Layout, wide: Layout, own: dict[str, Tensor]) -> Tensor:
        """`[k, n]` rows in `narrow` as rows in `wide`, with `own` or else zeros for the personal parameters."""
        parts, k = dict(zip(narrow.names, shared.split(narrow.sizes, 1), strict=True)), len(shared)
        parts |= {name: own[name][:k].reshape(k, -1) for name in self.personal if name in own}
        sizes = zip(wide.names, wide.sizes, strict=True)
        return torch.cat([parts[name] if name in parts else shared.new_zeros(k, size) for name, size in sizes], 1)

    def joined(self, shared: Tensor, own: dict[str, Tensor]) -> Tensor:
        return self.widened(shared, self.layout, self.whole.layout, own)

    def parted(self, rows: Tensor, wide: Layout) -> tuple[list[Tensor], dict[str, Tensor]]:
        parts = dict(zip(wide.names, rows.split(wide.sizes, 1), strict=True))
        return [parts[name] for name in self.layout.names], {name: parts[name] for name in self.personal}

    def shared(self, rows: Tensor) -> Tensor:
        return torch.cat(self.parted(rows, self.whole.layout)[0], 1)

    def true_buffers(self, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: buffers[name] for name in self.whole.initial.buffers}

    def complete(self, model: Model) -> Model:
        x = self.joined(model.x[None], {name: model.buffers[name][None] for name in self.personal})[0]
        return Model(x, State(**self.true_buffers(dict(model.buffers))))


@dataclass(frozen=True)
class _PersonalTrainer(Trainer):
    whole: Trainer
    parts: _Parts
    weight_decay: float
    has_descent = True

    def permitted(self, permit: Any) -> Trainer:
        return replace(self, whole=self.whole.permitted(permit))

    def blocks(self, work: Work, dense_rows: bool) -> list[Ints]:
        return self.whole.blocks(work, dense_rows=True)

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> LocalResult:
        k = len(work)
        parts = self.parts
        subspace = objective.subspace
        full = parts.whole.layout
        wider = subspace and subspace.within(full, parts.whole.initial.x)
        narrow, wide = (subspace.narrow, wider.narrow) if subspace and wider else (parts.layout, full)
        rates = objective.rates and dict(zip(parts.layout.names, objective.rates, strict=True))
        whole = replace(
            objective,
            start=parts.joined(objective.start.expand(k, -1), buffers),
            shift=None if objective.shift is None else parts.widened(objective.shift.expand(k, -1), narrow, wide, {}),
            anchor=None if objective.anchor is None else parts.joined(objective.anchor.expand(k, -1), {}),
            subspace=wider,
            rates=[rates.get(name, 1.0) for name in full.names] if rates else None,
            unpulled=frozenset(full.names.index(name) for name in parts.personal),
        )
        outcome = self.whole.descend(work, whole, parts.true_buffers(buffers))
        shared, own = parts.parted(outcome.moves.dense(), wide)
        for name, move in own.items():
            buffers[name] += move.reshape(buffers[name].shape)
        return LocalResult(Moves([FormedPiece(part) for part in shared]), outcome.loss, outcome.steps)

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        return _PersonalOracle(self, work, buffers)

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        parts = self.parts
        losses, gradients = self.whole.gradients(work, parts.joined(points, buffers), parts.true_buffers(buffers))
        return losses, parts.shared(gradients)

    def steps_per_epoch(self, work: Work) -> Ints:
        return self.whole.steps_per_epoch(work)

    def batches(self, work: Work, position: int) -> Iterator[tuple[Any, Any]]:
        return self.whole.batches(work, position)

    def labels(self, work: Work, position: int) -> Tensor:
        return self.whole.labels(work, position)

    def peer_evaluator(self, examination: EvaluationSettings) -> PeerEvaluator:
        evaluate = self.whole.peer_evaluator(examination)
        return lambda client, model, features: evaluate(client, self.parts.complete(model), features)

    def judging_rows(self) -> list[JudgingRows]:
        return self.whole.judging_rows()


class _PersonalOracle(Oracle):
    """After each local step, the personal layers take a plain step along their gradient at its last call."""

    def __init__(self, trainer: _PersonalTrainer, work: Work, buffers: dict[str, Tensor]) -> None:
        self._parts = trainer.parts
        self._buffers = buffers
        self._decay = trainer.weight_decay
        self._whole = trainer.whole.oracle(work, self._parts.true_buffers(buffers))
        self._lr = torch.from_numpy(work.lr[:, None]).to(self._parts.whole.initial.x)
        self._gradients: dict[str, Tensor] = {}

    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        losses, values = self._whole(self._parts.joined(points, self._buffers), batch)
        shared, self._gradients = self._parts.parted(values, self._parts.whole.layout)
        return losses, torch.cat(shared, 1)

    def stepped(self, clients: int) -> None:
        for name, gradient in self._gradients.items():
            own = self._buffers[name][:clients].view(clients, -1)
            own -= self._lr[:clients] * gradient[:clients].add(own, alpha=self._decay)
