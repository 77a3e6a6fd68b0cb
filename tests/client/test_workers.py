"""Blocks that train in forked processes give the bits, and have the effects, that they would on threads."""

import faulthandler
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from joblib.externals.loky import get_reusable_executor
from torch import nn

import fedkeel
from fedkeel.client import workers
from fedkeel.core.processes import forking, pool
from fedkeel.core.processes.shared_memory import Packer, SharedMemory
from fedkeel.core.processes.user_state import UserState
from fedkeel.core.workers import WorkerPool, side_by_side, spare_threads
from fedkeel.errors import ModelError
from fedkeel.kernels import splitting
from fedkeel.studies.workers import Workers
from support import assert_same_bits, blobs, mlp, seeded, untimed

pytestmark = pytest.mark.skipif(not forking.can_fork(), reason="workers are threads here")

CLIENTS = blobs([9, 12, 7, 10, 8])
PARENT = os.getpid()


@pytest.fixture
def answered(monkeypatch):
    """Even a tiny run takes processes. The list has an entry for each block that one of them trained."""
    monkeypatch.setattr(workers, "_OPERATION", 10**7)
    found, call = [], pool._Worker.call

    def noting(worker, *args):
        if (answer := call(worker, *args)) is not None:
            found.append(worker)
        return answer

    monkeypatch.setattr(pool._Worker, "call", noting)
    before = psutil.Process().children()
    yield found
    assert psutil.Process().children() == before


def fit(model, clients=CLIENTS, **settings):
    usual = {"rounds": 2, "local_batch_size": 5, "engine_kernel": "loop", "engine_workers": 2}
    return fedkeel.fit(model, clients, **usual | settings)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def hooked(hook):
    model = mlp()
    model[0].register_forward_hook(hook)
    return model


def in_a_worker(action):
    """A model that does this at each step in any process but the test's."""

    def forward(x):
        if os.getpid() != PARENT:
            action()
        return x

    return mlp(Calling(forward))


def ragged():
    return [[(torch.from_numpy(x[: 2 + i % 4]), y) for i, (x, y) in enumerate(zip(*rows))] for rows in CLIENTS]  # noqa: B905


def padded(rows):
    x = torch.stack([nn.functional.pad(x, (0, 6 - len(x))) for x, _ in rows])
    return x + 0.01 * torch.randn_like(x), torch.tensor([y for _, y in rows])


CASES = {
    "global generators": lambda: (mlp(Calling(lambda x: x * random.random() + np.random.rand() + torch.rand(16))), {}),
    "hook": lambda: (hooked(lambda layer, inputs, output: output.tanh()), {"local_optimizer": "adam"}),
    "own loss": lambda: (mlp(nn.Dropout()), {"algorithm": "moon"}),
    "client state": lambda: (mlp(nn.BatchNorm1d(16)), {"algorithm": "scaffold", "clients_per_round": 4}),
    "collated": lambda: (mlp(), {"clients": ragged(), "collate": padded}),
    "partly compiled": lambda: (
        mlp(nn.BatchNorm1d(16), nn.AlphaDropout()),
        {"clients": blobs([7] * 260), "engine_kernel": "graph"},
    ),
    "accumulation": lambda: (mlp(), {"local_accumulate": 2, "updates_clip": 0.1, "aggregator": "median"}),
    "peers": lambda: (mlp(), {"algorithm": "gossip"}),
    "game": lambda: (None, {"data": {"name": "synthetic", "clients": 5}, "game": {"name": "worst"}}),
    "factored": lambda: (mlp(width=300), {"clients": blobs([4] * 300), "engine_kernel": "stack"}),
}


@pytest.mark.parametrize(
    "case", [*list(CASES)[:2], *(pytest.param(c, marks=pytest.mark.slow) for c in list(CASES)[2:])]
)
def test_the_same_bits_on_one_thread_on_threads_and_in_processes(case, answered, monkeypatch):
    def outcome(count):
        model, settings = CASES[case]()
        if model is None:
            tables = {"rounds": 2, "model": {"name": "linear"}, "local": {"steps": 2}}
            result = fedkeel.run(settings | tables | {"engine": {"kernel": "loop", "workers": count}})
        else:
            result = fit(model, engine_workers=count, **settings)
        return result.models["0"].state_dict() if case == "peers" else result.weights, untimed(result.history)

    weights, history = outcome(1)
    assert not answered
    for count, forks in (2, True), (5, True), (2, False):
        answered.clear()
        monkeypatch.setattr(workers, "can_fork", lambda forks=forks: forks)
        found = outcome(count)
        assert len({*answered}) > 1 if forks else not answered
        assert_same_bits(found[0], weights)
        assert found[1] == history


@pytest.mark.slow
def test_a_process_uses_the_cores_that_no_other_has(answered, monkeypatch, capsys):
    def weights(count):
        return fit(mlp(width=64), blobs([10, 10]), engine_workers=count).weights

    monkeypatch.setattr(splitting, "_LEAST_MULTIPLICATIONS", 100)
    monkeypatch.setattr(splitting, "_USES_BEFORE_A_CHECK", 0)
    monkeypatch.setattr(splitting, "side_by_side", lambda tasks: print(spare_threads()) or side_by_side(tasks))
    assert_same_bits(weights(6), weights(1))
    assert len(answered) == 4 and {*capsys.readouterr().out.split()} == {"3"}


def test_counted_work_decides():
    def children(model, clients, **settings):
        counts = []
        before = len(psutil.Process().children())
        fit(model, clients, callbacks=[lambda *_: counts.append(len(psutil.Process().children())) or True], **settings)
        return counts[0] - before

    assert children(mlp(), CLIENTS) == 0
    assert children(mlp(), blobs([100] * 4), rounds=1000) == 2
    assert children(mlp(), blobs([100] * 4), rounds=1000, engine_workers=1) == 0
    assert children(mlp(), blobs([60]), rounds=1000) == 0


def test_processes_are_not_started_beyond_the_memory_limit(answered, monkeypatch):
    monkeypatch.setattr(workers, "PROCESS_BYTES", 10**9)
    held = psutil.Process().memory_info().rss / 1e6
    fit(mlp(), engine_memory_mb=held + 1000)
    assert not answered
    fit(mlp(), engine_memory_mb=held + 3000)
    assert answered


def test_a_hook_records_every_step_in_the_callers_list(answered):
    def steps(count):
        seen = []
        fit(hooked(lambda layer, inputs, output: seen.append(len(output))), engine_workers=count)
        return sorted(seen)

    assert steps(2) == steps(1)


def test_what_no_trial_showed_is_recorded_once(answered):
    seen = []

    @dataclass(frozen=True, kw_only=True)
    class Late(fedkeel.Algorithm):
        def client(self, local, mine, message):
            if local.context.round == 2:
                seen.extend(local.ids)
            return fedkeel.Reply(updates={"dx": local.descend(message.x)})

        def round(self, server, cohort):
            return fedkeel.State(x=server.x + cohort.aggregate(server).dx)

    found = fit(mlp(), algorithm=Late(), rounds=3)
    assert sorted(seen) == [*"01234"] and len(answered) == 5
    assert_same_bits(found.model.state_dict(), fit(mlp(), rounds=3, engine_workers=1).model.state_dict())


def test_workers_see_what_a_callback_changes(answered):
    def weights(count):
        scale = [1.0]
        model = mlp(Calling(lambda x: x * scale[0]))
        halve = lambda *_: scale.__setitem__(0, scale[0] / 2)  # noqa: E731
        return fit(model, rounds=3, callbacks=[halve], engine_workers=count).model.state_dict()

    assert_same_bits(weights(2), weights(1))
    assert len(answered) == 15


class Holder:
    total = 0
    __slots__ = ("value",)


CHANGES = {
    "list": (list, lambda held: held.append(1)),
    "nested": (lambda: {"a": [{"b": 0.5}]}, lambda held: held["a"][0].update(b=1.5)),
    "slot": (Holder, lambda held: setattr(held, "value", 1)),
    "class": (Holder, lambda held: setattr(Holder, "total", Holder.total + 1)),
    "counts": (lambda: np.zeros(50_000), lambda held: held.put(12_345, 1)),
    "tensor": (lambda: torch.zeros(100_000), lambda held: held[777:778].add_(1)),
    "data": (lambda: nn.Linear(200, 200), lambda held: held.weight.data.mul_(0.5)),
    "generator": (lambda: np.random.default_rng(0), lambda held: held.random()),
    "torch generator": (torch.Generator, lambda held: torch.rand(1, generator=held)),
    "method": (lambda: [].append, lambda held: held(1)),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_behind_a_closure_is_seen(kind):
    make, change = CHANGES[kind]
    held = make()
    state = UserState(lambda: held)
    assert state.is_visible and not state.has_changed()
    change(held)
    assert state.has_changed()


def test_a_file_or_a_lock_cannot_be_seen_into(tmp_path):
    lock = threading.Lock()
    with (tmp_path / "log").open("w") as file:
        assert not UserState(lambda: file).is_visible and not UserState(lambda: lock).is_visible


def test_an_exception_comes_with_its_own_traceback(answered):
    def fail(x):
        if len(x) == 1 and x.requires_grad:
            raise KeyError("one row")
        return x

    with pytest.raises(ModelError, match=r"client 1.*one row.*test_workers.py") as raised:
        fit(mlp(Calling(fail)), blobs([10, 6]))
    assert isinstance(raised.value.__cause__, KeyError)


def test_prints_warnings_and_logs_reach_the_caller(answered, capsys, caplog):
    def speak():
        print("step")
        warnings.warn("careful", FutureWarning, stacklevel=1)
        logging.getLogger("mine").warning("at %s", "work")

    with warnings.catch_warnings(record=True, action="default") as caught:
        fit(in_a_worker(speak), blobs([5, 5, 10]))
    assert capsys.readouterr().out == "step\n" * 8
    assert caplog.messages == ["at work"] * 8
    assert [(each.category, each.filename) for each in caught] == [(FutureWarning, __file__)]


@pytest.mark.parametrize(("number", "words"), [(signal.SIGKILL, "lack of memory"), (signal.SIGSEGV, "crashed")])
def test_a_dead_worker_is_an_error_and_the_folder_resumes(number, words, answered, tmp_path, monkeypatch):
    def kill(line, model):
        if line["round"] == 2:
            os.kill(answered[-1]._id, number)

    settings = {"algorithm": "scaffold", "rounds": 4}
    # pytest's own would print the worker's stack.
    monkeypatch.setattr(forking, "try_pytorch", faulthandler.disable)
    with pytest.raises(fedkeel.Error, match=f"In round 3, the worker process for client . .*{words}"):
        fit(mlp(), out=tmp_path, checkpoint_every=1, callbacks=[kill], **settings)
    resumed = fit(mlp(), out=tmp_path, resume=True, **settings)
    assert_same_bits(resumed.model.state_dict(), fit(mlp(), engine_workers=1, **settings).model.state_dict())


def test_threads_train_if_a_fork_cannot(answered, monkeypatch):
    monkeypatch.setattr(forking, "try_pytorch", lambda: 1 / 0)
    assert_same_bits(fit(mlp()).model.state_dict(), fit(mlp(), engine_workers=1).model.state_dict())
    assert not answered


@pytest.mark.slow
def test_frozen_weights_and_rows_are_held_once(answered):
    frozen = seeded(lambda: nn.Linear(5000, 5000).requires_grad_(False))
    own = []

    def measure(*_):
        own[:] = [child.memory_full_info().uss for child in map(psutil.Process, {each._id for each in answered})]

    rows = [(torch.randn(2500, 5000), torch.arange(2500) % 3) for _ in range(2)]
    fit(nn.Sequential(frozen, nn.Linear(5000, 3)), rows, local_steps=2, callbacks=[measure])
    assert len(own) == 2 and max(own) < workers.PROCESS_BYTES < frozen.weight.nbytes


SCRIPT = """
import os, sys, threading, time, psutil, torch, fedkeel

torch.set_num_threads(2)
(torch.rand(500, 500, requires_grad=True) @ torch.rand(500, 500)).tanh().sum().backward()
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
print("once")
parent, stuck, gain = os.getpid(), sys.argv[1], lambda x: 2 * x

class Net(torch.nn.Linear):
    def forward(self, x):
        if os.getpid() != parent and os.path.exists(stuck):
            time.sleep(600)
        return gain(super().forward(x))

def report(line, model):
    open(stuck, "w").close()
    print(*(child.pid for child in psutil.Process().children()), flush=True)

clients = [(torch.randn(200, 4), torch.arange(200) % 2) for _ in range(4)]
fedkeel.fit(Net(4, 2), clients, rounds=1000, callbacks=[report])
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_script_without_a_main_guard_leaves_no_orphan(number, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "stuck"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, start_new_session=True, preexec_fn=default, **pipes) as script:
        try:
            assert script.stdout.readline() == "once\n"
            children = [psutil.Process(int(word)) for word in script.stdout.readline().split()]
            assert len(children) == 2
            while script.poll() is None:
                time.sleep(0.5)
                # As a terminal does, Ctrl-C goes to the whole group.
                (os.killpg if number == signal.SIGINT else os.kill)(script.pid, number)
                with suppress(subprocess.TimeoutExpired):
                    script.wait(3)
            # The workers hold the same pipes, so these end only when they have.
            printed, errors = script.communicate(timeout=20)
        finally:
            script.kill()
    assert not printed and errors.count("KeyboardInterrupt") == (number == signal.SIGINT)


@pytest.mark.slow
def test_the_runs_of_a_study_share_the_cores(monkeypatch):
    def cores():
        import torch

        from fedkeel.core.workers import WorkerPool

        return WorkerPool(None, torch.device("cpu")).workers

    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    try:
        assert [count for _, count in Workers(2).run([cores, cores])] == [max(1, torch.get_num_threads() // 2)] * 2
    finally:
        get_reusable_executor(reuse=True).shutdown()


@given(st.lists(st.integers(0, 3000) | st.none(), max_size=40))
def test_slots_in_use_never_overlap(sizes):
    memory, held = SharedMemory(), []
    for mark, size in enumerate(sizes):
        if size is None:
            del held[len(held) // 2 : len(held) // 2 + 1]
        else:
            held.append((mark, memory.lent(memory.reserve(size))))
            held[-1][1][:] = mark
    assert all((content == mark).all() for mark, content in held)
    held.clear()
    assert memory.reserve(10**6).offset == 0


@given(
    st.integers(0, 5), st.integers(1, 3), st.sampled_from([torch.bool, torch.bfloat16, torch.float32, torch.cdouble])
)
def test_tensors_cross_with_their_strides_and_alignment(start, step, dtype):
    whole = (torch.arange(60) % 7).to(dtype).view(6, 10)
    sent = [whole[1:, start::step].T, whole[4].expand(3, 10), whole[2, 3], whole[:0], whole.clone().conj()]
    memory, packer = SharedMemory(), Packer(sent)
    packer.write(content := memory.at(memory.reserve(packer.size)))
    found = packer.packed.opened(content)
    assert all(map(torch.equal, found, sent))
    for ours, theirs in zip(found[:3], sent, strict=False):
        assert (ours.stride(), ours.data_ptr() % 64) == (theirs.stride(), theirs.data_ptr() % 64)


@pytest.mark.parametrize(("count", "tasks", "each"), [(1, 1, 1), (6, 1, 6), (6, 2, 3), (6, 4, 1), (2, 9, 1)])
def test_tasks_share_the_threads_that_no_task_has(count, tasks, each):
    with WorkerPool(count, torch.device("cpu")) as threads:
        assert list(threads.map(lambda _: spare_threads(), range(tasks))) == [each] * tasks
        assert spare_threads() == count
    assert spare_threads() == 1
