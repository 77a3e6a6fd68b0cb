"""Plug-ins from files, and their state across a checkpoint."""

import random
import shutil
import threading
from collections import Counter, defaultdict, deque

import numpy as np
import own_plug_ins as papers
import pytest
import torch

import fedkeel
from fedkeel.core.own_state import Keeper
from fedkeel.storage import checkpoint
from support import assert_same_bits, blobs, mlp, untimed

CLIENTS = blobs([12, 20, 16])


def test_every_kind_from_a_file_resumes_exactly_and_an_edit_is_noticed(tmp_path):
    file, out = shutil.copy(papers.__file__, tmp_path / "mine.py"), tmp_path / "run"
    whole = fedkeel.run(papers.everything(file, 8))
    fedkeel.run(papers.everything(file, 2), out)
    resumed = fedkeel.run(papers.everything(file, 8), out, resume=True)
    assert len(whole.history) == 5 and {"test_top3", "noisy_top3", "noisy_accuracy"} <= whole.final.keys()
    assert untimed(resumed.history) == untimed(whole.history) == untimed(fedkeel.run(out, out, resume=True).history)
    assert_same_bits(resumed.weights, whole.weights)
    assert (out / "code" / "mine.py").read_bytes() == file.read_bytes()
    file.write_text(file.read_text().replace("0.01", "0.02"))
    with pytest.raises(fedkeel.Error, match=r"mine\.py has changed"):
        fedkeel.run(papers.everything(file, 8), out, resume=True)


def test_a_run_that_a_callback_stopped_goes_on_without_it(tmp_path):
    def fit(**more):
        return fedkeel.fit(mlp(), CLIENTS, rounds=4, aggregator=papers.FoolsGold(), **more)

    assert len(fit(out=tmp_path, callbacks=[papers.Patience(2)]).history) == 2
    assert len(fit(out=tmp_path, callbacks=[papers.Patience(2)], resume=True).history) == 2
    assert_same_bits(fit(out=tmp_path, resume=True).weights, fit().weights)


def test_another_object_is_refused_and_so_is_the_folder_alone(tmp_path):
    fedkeel.run(experiment := papers.everything(papers.__file__, 1) | {"aggregator": papers.FoolsGold(1.0)}, tmp_path)
    with pytest.raises(fedkeel.Error, match=r"code of aggregator\.name has changed"):
        fedkeel.run(experiment | {"aggregator": papers.FoolsGold(2.0)}, tmp_path, resume=True)
    with pytest.raises(fedkeel.Error, match=r"aggregator\.name was a Python object"):
        fedkeel.run(tmp_path, tmp_path, resume=True)


WITH_GLOBALS = """
import numpy as np
import torch.nn.functional as F

past, calls, rng = [], 0, np.random.default_rng(0)

def count():
    global calls
    calls += 1
    return calls

def smoothed(updates):
    past.append(updates.mean(0) * rng.random())
    return F.hardtanh(sum(past) / count())

class Counting:
    calls = 0

    def __call__(self, updates):
        Counting.calls += 1
        return updates[0] / Counting.calls
"""


def test_a_files_global_variables_are_state_too_and_one_in_a_class_is_noticed(tmp_path):
    def fit(rounds, thing="smoothed", **more):
        return fedkeel.fit(mlp(), CLIENTS, rounds=rounds, aggregator=f"{tmp_path}/mine.py:{thing}", **more)

    (tmp_path / "mine.py").write_text(WITH_GLOBALS)
    fit(2, out=tmp_path / "run")
    assert_same_bits(fit(4, out=tmp_path / "run", resume=True).weights, fit(4).weights)
    with pytest.warns(fedkeel.RunWarning, match="changes calls in its class"):
        fit(1, "Counting", out=tmp_path / "other")


class Locking:
    def __call__(self, updates):
        self.lock = threading.Lock()
        return updates.mean(0)


class Saving(Locking):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert state == {}


def test_state_that_cannot_be_saved_warns_and_is_not_resumed(tmp_path):
    with pytest.warns(fedkeel.RunWarning, match=r"self\.lock holds a lock"):
        fedkeel.fit(mlp(), CLIENTS, rounds=1, aggregator=Locking, out=tmp_path / "a")
    with pytest.raises(fedkeel.Error, match=r"aggregator Locking has state that .* cannot be resumed"):
        fedkeel.fit(mlp(), CLIENTS, rounds=2, aggregator=Locking, out=tmp_path / "a", resume=True)
    for rounds in (1, 2):
        result = fedkeel.fit(mlp(), CLIENTS, rounds=rounds, aggregator=Saving, out=tmp_path / "b", resume=True)
    assert len(result.history) == 2


class Learner(torch.nn.Module):
    """It keeps all that a paper's code might."""

    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.optimiser = torch.optim.Adam(self.net.parameters())
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)
        self.windows = defaultdict(lambda: deque(maxlen=2))
        self.counts, self.steps, self.last = Counter(), 0, None

    def forward(self):
        x = torch.randn(6, generator=self.generators[2])
        self.net(x).square().sum().backward()
        self.optimiser.step()
        self.steps += 1
        self.counts[self.steps % 2, "key"] += 1
        self.last = self.windows[np.int64(self.steps % 2)]
        self.last.append(self.generators[0].random(1) + self.generators[1].random())
        return self.net(x).tolist(), repr(self.windows.items()), dict(self.counts)


def through_a_file(keeper, new, path):
    checkpoint.save(path, keeper.snapshot(), {})
    Keeper(new).restore(checkpoint.load(path)[0])
    return new


def test_modules_optimisers_and_generators_go_on_as_they_would_have(tmp_path):
    keeper = Keeper(first := Learner())
    for _ in range(3):
        first()
    second = through_a_file(keeper, Learner(), tmp_path / "state")
    assert second.last is second.windows[1]
    assert [first() for _ in range(4)] == [second() for _ in range(4)]


def random_value(rng, depth):
    leaves = [
        lambda: rng.choice([None, True, 2**70, -0.0, float("nan"), float("inf"), "é", torch.half]),
        lambda: np.array(rng.random() * 100).astype(rng.choice("?bHfd"))[()],
        lambda: np.arange(6).reshape(2, 3).T[: rng.randrange(3)].astype(rng.choice("?ifU")),
        lambda: torch.tensor([rng.random()] * rng.randrange(3)).to(rng.choice([torch.bfloat16, torch.bool])),
    ]
    if not depth or rng.random() < 0.3:
        return rng.choice(leaves)()
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice([list, tuple, deque, lambda items: dict(zip([1, "1", (1, 2)], items, strict=False))])(items)


def test_any_nest_of_plain_values_comes_back_the_same(tmp_path):
    keeper = Keeper(first := Locking())
    first.values = [random_value(random.Random(seed), 4) for seed in range(200)]
    assert repr(through_a_file(keeper, Locking(), tmp_path / "state").values) == repr(first.values)


def test_state_in_a_closure_is_not_lost_without_a_word(tmp_path):
    def with_momentum():
        last = [0]

        def aggregate(updates):
            last[0] = 0.5 * last[0] + updates.mean(0)
            return last[0]

        return aggregate

    with pytest.warns(fedkeel.RunWarning, match="cannot be resumed: it changes last in its closure"):
        fedkeel.fit(mlp(), CLIENTS, rounds=2, aggregator=with_momentum(), out=tmp_path)
