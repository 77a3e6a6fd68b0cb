"""Personal layers: parameters that each client trains with the rest, and keeps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from fedkeel.core.arrays import Bools, Ints
from fedkeel.core.layout import Layout
from fedkeel.core.moves import FormedPiece, Moves
from fedkeel.core.options import OptionError
from fedkeel.core.peers import Examination
from fedkeel.core.problem import Examiner, Map, Model, Objective, Oracle, Outcome, Problem, StepRule, Work
from fedkeel.core.state import State
from fedkeel.problems.supervised import SupervisedProblem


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
    names = [name for name in layout.names if any(matches(name, pattern) for pattern in patterns)]
    if len(names) == len(layout.names):
        raise OptionError("model.personal", 'leaves nothing to share. For that, use algorithm.name = "local".')
    return names


class PersonalProblem(Problem):
    """Algorithms see only the shared parameters. The personal ones travel as private buffers.

    A module's buffers are personal too when all of its parameters are.
    """

    def __init__(self, whole: SupervisedProblem, patterns: Sequence[str], rule: StepRule) -> None:
        self.whole, self._rule = whole, rule
        self._personal = _personal_names(whole.network.template, whole.layout, patterns)
        values = dict(zip(whole.layout.names, whole.layout.split(whole.initial.x), strict=True))
        self.layout = Layout.of((name, value) for name, value in values.items() if name not in self._personal)
        held = whole.initial.buffers.replace(**{name: values[name].clone() for name in self._personal})
        self.initial = Model(Layout.join(values[name] for name in self.layout.names), held)
        owners = {_owner(name) for name in self._personal} - {_owner(name) for name in self.layout.names}
        self.private = frozenset(name for name in held if name in self._personal or _owner(name) in owners)
        self.ids, self.rows, self.mass, self.kernel = whole.ids, whole.rows, whole.mass, whole.kernel
        self.initial_loss, self.signature = whole.initial_loss, whole.signature
        self.learns_buffers, self.changes_when_run = whole.learns_buffers, whole.changes_when_run
        self.assigned, self.shared_state = whole.assigned, whole.shared_state
        self.measures_training_rows, self.integer_buffer = whole.measures_training_rows, whole.integer_buffer

    def _widened(self, shared: Tensor, narrow: Layout, wide: Layout, own: dict[str, Tensor]) -> Tensor:
        """`[k, n]` rows in `narrow` as rows in `wide`, with `own` or else zeros for the personal parameters."""
        parts, k = dict(zip(narrow.names, shared.split(narrow.sizes, 1), strict=True)), len(shared)
        parts |= {name: own[name][:k].reshape(k, -1) for name in self._personal if name in own}
        sizes = zip(wide.names, wide.sizes, strict=True)
        return torch.cat([parts[name] if name in parts else shared.new_zeros(k, size) for name, size in sizes], 1)

    def joined(self, shared: Tensor, own: dict[str, Tensor]) -> Tensor:
        return self._widened(shared, self.layout, self.whole.layout, own)

    def parted(self, rows: Tensor, wide: Layout) -> tuple[list[Tensor], dict[str, Tensor]]:
        parts = dict(zip(wide.names, rows.split(wide.sizes, 1), strict=True))
        return [parts[name] for name in self.layout.names], {name: parts[name] for name in self._personal}

    def true_buffers(self, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: buffers[name] for name in self.whole.initial.buffers}

    def complete(self, model: Model) -> Model:
        x = self.joined(model.x[None], {name: model.buffers[name][None] for name in self._personal})[0]
        return Model(x, State(**self.true_buffers(dict(model.buffers))))

    def steps_per_epoch(self, clients: Ints) -> Ints:
        return self.whole.steps_per_epoch(clients)

    def blocks(self, work: Work, formed: bool) -> list[Ints]:
        return self.whole.blocks(work, formed=True)

    def descend(self, work: Work, objective: Objective, buffers: dict[str, Tensor]) -> Outcome:
        k, names, subspace = len(work), self.whole.layout.names, objective.subspace
        wider = subspace and subspace.within(self.whole.layout, self.initial.x)
        narrow, wide = (subspace.narrow, wider.narrow) if subspace and wider else (self.layout, self.whole.layout)
        rates = objective.rates and dict(zip(self.layout.names, objective.rates, strict=True))
        whole = Objective(
            start=self.joined(objective.start.expand(k, -1), buffers),
            shift=None if objective.shift is None else self._widened(objective.shift.expand(k, -1), narrow, wide, {}),
            pull=objective.pull,
            anchor=None if objective.anchor is None else self.joined(objective.anchor.expand(k, -1), {}),
            tolerance=objective.tolerance,
            subspace=wider,
            rates=[rates.get(name, 1.0) for name in names] if rates else None,
            unpulled=frozenset(names.index(name) for name in self._personal),
        )
        outcome = self.whole.descend(work, whole, self.true_buffers(buffers))
        shared, own = self.parted(outcome.moves.dense(), wide)
        for name, move in own.items():
            buffers[name] += move.reshape(buffers[name].shape)
        return Outcome(Moves([FormedPiece(part) for part in shared]), outcome.loss, outcome.steps)

    def oracle(self, work: Work, buffers: dict[str, Tensor]) -> Oracle:
        return _PersonalOracle(self, work, buffers, self._rule.weight_decay)

    def gradients(self, work: Work, points: Tensor, buffers: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        losses, gradients = self.whole.gradients(work, self.joined(points, buffers), self.true_buffers(buffers))
        return losses, torch.cat(self.parted(gradients, self.whole.layout)[0], 1)

    def fresh(self, key: int) -> Tensor:
        return torch.cat(self.parted(self.whole.fresh(key)[None], self.whole.layout)[0], 1)[0]

    def examiner(self, examination: Examination, clients: Ints) -> Examiner:
        examine = self.whole.examiner(examination, clients)
        return lambda client, model, features: examine(client, self.complete(model), features)

    def score_only(self, clients: Bools) -> None:
        self.whole.score_only(clients)

    def score(self, model: Model | Callable[[int], Model], map_: Map) -> dict[str, Any]:
        if isinstance(model, Model):
            return self.whole.score(self.complete(model), map_)
        return self.whole.score(lambda client: self.complete(model(client)), map_)

    def weights(self, model: Model) -> dict[str, Tensor]:
        return self.whole.weights(self.complete(model))

    def assembler(self) -> Callable[[dict[str, Tensor]], Any]:
        return self.whole.assembler()

    def fingerprint(self) -> dict[str, str]:
        return self.whole.fingerprint()


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


class _PersonalOracle(Oracle):
    """After each local step, the personal layers take a plain step along their gradient at its last call."""

    def __init__(self, problem: PersonalProblem, work: Work, buffers: dict[str, Tensor], weight_decay: float) -> None:
        self._problem, self._buffers, self._decay = problem, buffers, weight_decay
        self._whole = problem.whole.oracle(work, problem.true_buffers(buffers))
        self._lr = torch.from_numpy(work.lr[:, None]).to(problem.initial.x)
        self._gradients: dict[str, Tensor] = {}

    def __call__(self, points: Tensor, batch: int) -> tuple[Tensor | None, Tensor]:
        losses, values = self._whole(self._problem.joined(points, self._buffers), batch)
        shared, self._gradients = self._problem.parted(values, self._problem.whole.layout)
        return losses, torch.cat(shared, 1)

    def stepped(self, clients: int) -> None:
        for name, gradient in self._gradients.items():
            own = self._buffers[name][:clients].view(clients, -1)
            own -= self._lr[:clients] * gradient[:clients].add(own, alpha=self._decay)
