"""A transport: it takes the clients one by one, backwards, and never reaches the one that is `offline`."""

from contextlib import contextmanager
from dataclasses import dataclass

from fedkeel.client.runtime import ClientRuntime
from fedkeel.client.store import ClientStore
from fedkeel.config.engine import EngineSettings
from fedkeel.core.transport import Transport
from fedkeel.factory.setup import choose_device, set_up


class Lossy(Transport):
    def __init__(self, setup, offline):
        self.problem, self.offline = setup.problem, offline
        self.runtime = ClientRuntime(setup.plan, setup.problem.trainer, setup.problem.clients.ids)
        self.store = ClientStore(setup.problem.clients.ids)

    def fit(self, requests, receive):
        for request in reversed(requests):
            if self.problem.clients.names(request.work.clients) != [self.offline]:
                yield receive(self.runtime.fit(request, self.runtime.load(request, self.store)))

    def evaluate(self, models):
        return self.problem.evaluator.evaluate(models, map)


@dataclass(frozen=True, kw_only=True)
class LossySettings(EngineSettings):
    name = "lossy"
    offline: str

    @contextmanager
    def connect(self, experiment, folder):
        setup = set_up(experiment, choose_device(experiment.general))
        yield setup, Lossy(setup, self.offline)
