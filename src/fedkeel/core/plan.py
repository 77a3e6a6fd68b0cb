"""What server and clients agree on before the first round."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from fedkeel.core import streams
from fedkeel.core.algorithm import Algorithm, Context
from fedkeel.core.allow_list import AllowList
from fedkeel.core.fine_tuning import FineTuning
from fedkeel.core.model import Model, ModelInfo
from fedkeel.core.state import State, nest, unnest
from fedkeel.core.training import StepRule
from fedkeel.core.traits import Traits


@dataclass(frozen=True)
class TrainingPlan:
    """It holds no data and no state, so each side can make its own from the experiment."""

    model: ModelInfo
    algorithm: Algorithm
    step_rule: StepRule
    seed: int
    horizon: int
    allowed: AllowList
    fine_tuning: FineTuning | None = None

    @cached_property
    def traits(self) -> Traits:
        return self.algorithm.traits()

    @property
    def has_client_state(self) -> bool:
        """Whether the algorithm keeps anything at its clients."""
        return type(self.algorithm).init_client is not Algorithm.init_client

    def context(self, round: int) -> Context:
        model = self.model
        only_updates = not self.allowed.scalars
        context = Context(
            round, self.seed, model.layout, model.dtype, model.device, self.horizon, model.domain, only_updates
        )
        access = model.access
        if access is not None:
            context = replace(context, head=access.head, features=access.features, classes=access.classes)
        return replace(context, personal=model.personal, initial=self._initial)

    def _initial(self, draw: int) -> Tensor:
        if not draw:
            return self.model.initial.x.clone()
        return self.model.domain.project(self.model.random_weights(streams.key(self.seed, "initial", draw)))

    @cached_property
    def client_buffers(self) -> State:
        """The initial values of the buffers that each client keeps for itself."""
        initial = self.model.initial.buffers
        if self.traits.own_models:
            return initial
        return State(**{name: buffer for name, buffer in initial.items() if name in self.model.local_buffers})

    @cached_property
    def server_buffers(self) -> State:
        """Those of the others, which the server sends out and averages."""
        initial = self.model.initial.buffers
        return State(**{name: buffer for name, buffer in initial.items() if name not in self.client_buffers})

    @cached_property
    def peer_buffers(self) -> State:
        """Those that go to a client's neighbours with its model, if it has neighbours."""
        initial = self.model.initial.buffers if self.traits.peer_to_peer else State()
        averaged = {name: b for name, b in initial.items() if b.is_floating_point() or b.is_complex()}
        return State(**{name: buffer for name, buffer in averaged.items() if name not in self.model.local_buffers})

    @property
    def has_one_model(self) -> bool:
        return not (self.traits.own_models or self.client_buffers or self.personalises)

    @property
    def personalises(self) -> bool:
        """Whether a client makes its own model anew each time that it is scored."""
        return self.algorithm.has_personalise or self.fine_tuning is not None

    @property
    def has_global_model(self) -> bool:
        """Whether the server's model is a whole one, though clients may have their own too."""
        if self.traits.own_models:
            return self.traits.also_global and not (self.model.local_buffers or self.model.trial.learns_buffers)
        return not self.client_buffers

    def client_model(self, shared: Model, held: State) -> Model:
        """The global model with whatever a client that holds this state keeps for itself."""
        x = held.get("algorithm/x", shared.x) if self.traits.own_models else shared.x
        return Model(x, shared.buffers.replace(**unnest(held, "buffer")))

    def new_client_state(self, message: State, round: int) -> State:
        """All that one client holds when `message` is the first that it receives."""
        return nest(algorithm=self.algorithm.init_client(message, self.context(round)), buffer=self.client_buffers)
