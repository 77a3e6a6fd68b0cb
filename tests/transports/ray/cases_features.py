"""Every feature through the Ray engine's own code, with actors that are objects of this process."""

import gc
import math
import shutil
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from isolated import only_inside

only_inside()

import numpy as np
import own_plug_ins as papers
import pytest
import ray
import structured
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.exceptions import ActorUnavailableError, GetTimeoutError, ObjectStoreFullError, OutOfDiskError, RayTaskError
from ray_support import OWN, assert_same
from torch import nn

import fedkeel
from fedkeel.config import catalogue
from fedkeel.diagnosis.examination import examine
from fedkeel.kernels import kernel
from fedkeel.server import aggregators
from fedkeel.studies.cluster import Cluster
from fedkeel.transports.ray import actor, client, pool, transport
from fedkeel.transports.ray.payload import Payload
from fedkeel.transports.ray.session import Resources
from support import QUADRATICS, assert_same_bits, blobs, experiment_in, mlp

ON_RAY = {"engine": {"name": "ray"}}
_LOCK = threading.Lock()


class StandIn:
    """The part of Ray that the engine uses. `kills` says of each call, and its number, whether its actor dies."""

    def __init__(self):
        self.calls, self.actors, self.kills = [], [], lambda method, number: False
        self._lock = threading.RLock()

    def remote(self, kind):
        return SimpleNamespace(options=lambda **_: SimpleNamespace(remote=partial(self._handle, kind)))

    def _handle(self, kind):
        self.actors.append(life := SimpleNamespace(actor=kind(), dead=False))
        methods = [name for name in vars(kind) if not name.startswith("_")]
        return SimpleNamespace(**{name: SimpleNamespace(remote=partial(self._later, life, name)) for name in methods})

    def _later(self, life, method, *arguments):
        return life, method, arguments

    def get(self, reference, timeout=None):
        life, method, arguments = reference
        # One at a time, because they share this process's random streams.
        with self._lock:
            self.calls.append(method)
            life.dead = life.dead or self.kills(method, self.calls.count(method))
            if life.dead:
                raise ActorUnavailableError("gone", None)
            try:
                return getattr(life.actor, method)(*arguments)
            except Exception as failure:
                raise RayTaskError(method, "", failure, proctitle="", pid=0, ip="127.0.0.1") from None


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    stand_in = StandIn()
    for name, function in {"remote": stand_in.remote, "get": stand_in.get, "put": lambda x: x, "kill": id}.items():
        monkeypatch.setattr(ray, name, function)
    monkeypatch.setattr(ray, "init", None)
    monkeypatch.setattr(transport, "session", contextmanager(lambda *_: (yield Resources(2, False))))
    monkeypatch.setattr(transport, "MOST_SENT_BYTES", 0)
    monkeypatch.setitem(kernel.MOST_CLIENTS, "cpu", 4)
    return stand_in


def fit(algorithm="fedavg", model=None, **settings):
    clients = blobs([14, 12, 12, 12, 12, 12, 12, 12])
    return fedkeel.fit(model or mlp(), clients, algorithm, **{"rounds": 3, "dtype": "float64"} | settings)


@pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")
@pytest.mark.parametrize("name", catalogue.algorithms())
def test_every_algorithm(name, cluster):
    settings = {"rounds": 2} | ({"data_validation_fraction": 0.4} if name == "lightyear" else {})
    settings |= {"model": mlp(torch.nn.BatchNorm1d(16))} if name == "fedbn" else {}
    assert_same(fit(name, engine_name="ray", **settings), fit(name, **settings))
    assert "train" in cluster.calls


FEATURES = {
    "noise at the server": {"privacy_noise": 0.5, "clients_per_round": 7},
    "noise at the client": {"privacy_noise": 0.1, "privacy_at": "client"},
    "noise for each row": {"privacy_noise": 0.1, "privacy_unit": "row"},
    "a lone attack": {"attack_name": "sign_flip", "attack_clients": 1},
    "spoilt replies": {"attack_name": "nan", "attack_clients": 1},
    "flipped labels": {"attack_name": "label_flip", "attack_clients": 2},
    "collusion": {"attack_name": "alie", "attack_clients": 2, "aggregator_name": "median"},
    "a backdoor": {"attack_name": "backdoor", "attack_scale": 2.0, "data_test_fraction": 0.3},
    "plug-ins": {
        "attack": papers.Drifting,
        "aggregator": papers.FoolsGold(),
        "sampler": papers.power_of_choice,
        "clients_per_round": 5,
        "partition": papers.by_label,
        "metrics": {"top2": papers.top_k},
        "extra_tests": {"other": blobs([9])[0]},
        "callbacks": [lambda line, model, lock=_LOCK: lock.locked()],
    },
    "a rule with memory": {"aggregator_name": "centered_clip"},
    "personal layers": {"model_personal": ["2.*"]},
    "buffers": {"model": mlp(nn.BatchNorm1d(16), nn.Dropout(0.3))},
    "local buffers": {"model": mlp(nn.BatchNorm1d(16)), "model_buffers": "local"},
    "clipping": {"updates_clip": 0.01},
    "error feedback": {"algorithm": "scaffold", "updates_compress": "topk", "clients_failure_rate": 0.3},
    "sampling by agreement": {"clients_sampling": "quality", "clients_per_round": 6},
    "a game": {"algorithm": "extragradient", "game_name": "worst"},
    "an own loss": {"loss": lambda outputs, targets: nn.functional.cross_entropy(outputs / 2, targets)},
}


@pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")
@pytest.mark.parametrize("feature", FEATURES)
def test_every_feature_even_if_actors_die(feature, cluster):
    cluster.kills = lambda method, number: (method, number) in {("train", 2), ("answer", 3)}
    assert_same(fit(**FEATURES[feature], engine_name="ray"), fit(**FEATURES[feature]))
    assert any(life.dead for life in cluster.actors)


def test_clients_that_are_made_on_demand(cluster):
    population = fedkeel.Population(lambda index: blobs([12], seed=index)[0], [12] * 8)
    settings = {"rounds": 2, "dtype": "float64", "clients_per_round": 6, "data_test_fraction": 0.25}
    assert_same(*(fedkeel.fit(mlp(), population, "scaffold", engine_name=on, **settings) for on in ("ray", "local")))
    assert "train" in cluster.calls


def test_plug_ins_from_a_file(tmp_path):
    experiment = papers.everything(papers.__file__, 3) | {"dtype": "float64"}
    fedkeel.run(experiment | {"rounds": 1}, tmp_path)
    assert_same(fedkeel.run(experiment | ON_RAY, tmp_path, resume=True), fedkeel.run(experiment))


@pytest.mark.parametrize("name", ["NextWord", "Packed", "TwoTasks"])
def test_batches_of_any_shape(name, cluster):
    model = structured.build(name)
    clients, settings = structured.loaders(name), {"rounds": 2, "loss": model.loss, "data_test_fraction": 0.25}
    assert_same(*(fedkeel.fit(model, clients, "scaffold", engine_name=on, **settings) for on in ("ray", "local")))
    assert "train" in cluster.calls


def test_affine_clients():
    experiment = {"rounds": 3, "dtype": "float64", "data": {"name": "affine", "path": str(QUADRATICS)}}
    assert_same(fedkeel.run(experiment | ON_RAY), fedkeel.run(experiment))


def test_a_secret_comes_from_the_checkpoint_when_a_run_resumes(tmp_path):
    private = {"privacy_noise": 0.1, "privacy_at": "client", "privacy_secret": True, "horizon": 3, "resume": True}
    fit(rounds=1, out=tmp_path / "a", **private)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    fit(out=tmp_path / "a", **private), fit(out=tmp_path / "b", engine_name="ray", **private)
    assert_same_bits(*(fedkeel.load(tmp_path / name, mlp()).model.state_dict() for name in "ab"))


@pytest.mark.parametrize("sketched", [False, True])
def test_a_mean_moves_sums_and_not_rows(monkeypatch, sketched):
    sizes, ask = [], transport.RayTransport._ask
    monkeypatch.setattr(aggregators, "KEPT_UPDATES_BYTES", 0 if sketched else 1 << 30)
    monkeypatch.setattr("fedkeel.storage.update_products.is_probed", lambda round: False)
    monkeypatch.setattr(transport.RayTransport, "_ask", lambda *a: sizes.append((found := ask(*a)).shape) or found)
    assert_same(fit(engine_name="ray"), fit())
    assert set(sizes) == {(6 * 16 + 16 + 16 * 3 + 3,), (4, 8192) if sketched else (4,)}


def test_actors_forget_old_uploads(cluster):
    gc.disable()
    try:
        fit(rounds=30, engine_name="ray", engine_workers=1)
    finally:
        gc.enable()
    assert 0 < len(cluster.actors[0].actor._kept) <= 3 * 2


def test_the_users_files_need_not_be_on_the_node(tmp_path, monkeypatch):
    (tmp_path / "sizes.py").write_text("def hidden():\n    return 5\n")
    (tmp_path / "own.py").write_text(OWN)
    own = {table: {"name": f"{tmp_path}/own.py:{table.title()}"} for table in ("data", "model", "algorithm")}
    experiment = {"rounds": 2, "dtype": "float64", **own}
    expected, client_factory = fedkeel.run(experiment), client.client_factory

    def sent_away(*arguments):
        recipe = client_factory(*arguments)
        for path in tmp_path.glob("*.py"):
            path.unlink()
        for name in [name for name in sys.modules if name.startswith("fedkeel_user_")]:
            monkeypatch.delitem(sys.modules, name)
        return recipe

    monkeypatch.setattr(client, "client_factory", sent_away)
    assert_same(fedkeel.run(experiment | ON_RAY), expected)


def test_a_model_that_cannot_be_sent_is_refused_before_anything_starts(tmp_path, cluster):
    lock = threading.Lock()
    with pytest.raises(fedkeel.Error, match=r"cannot all be sent to Ray: TypeError: cannot pickle"):
        fit(loss=lambda outputs, targets: outputs.mean() * bool(lock), engine_name="ray", out=tmp_path / "run")
    assert not cluster.actors and not (tmp_path / "run").exists()


def test_a_failure_in_the_users_code_reads_as_it_does_locally():
    class Broken(fedkeel.FedAvg):
        def client(self, local, mine, server):
            raise KeyError("oops")

    with pytest.raises(fedkeel.Error, match=r"^The client step of Broken failed: KeyError: 'oops' \(.*features\.py"):
        fit(Broken(), engine_name="ray")


@pytest.mark.parametrize("deadly", ["prepare", "train", "answer"])
def test_work_that_kills_every_actor_ends_the_run(cluster, deadly):
    cluster.kills = lambda method, number: method == deadly
    with pytest.raises(fedkeel.Error, match="The same work ended 3 Ray workers"):
        fit(engine_name="ray")


def test_meeting_the_many_actors_of_a_lost_node_does_not(cluster):
    def lose_all(method, number):
        for life in cluster.actors if (method, number) == ("train", 5) else []:
            life.dead = True
        return (method, number) == ("train", 5)

    cluster.kills = lose_all
    assert_same(fit(engine_name="ray", engine_workers=8), fit())


@pytest.mark.parametrize("kind", [ObjectStoreFullError, OutOfDiskError])
@pytest.mark.parametrize("puts", range(5))
def test_a_run_that_fills_the_object_store_says_so_and_resumes(monkeypatch, tmp_path, kind, puts):
    room = iter(range(puts))

    def put(content):
        if next(room, None) is None:
            raise kind("no room")
        return content

    with monkeypatch.context() as patch, pytest.raises(fedkeel.Error, match=r"^Ray's object store is full"):
        patch.setattr(ray, "put", put)
        fit(engine_name="ray", out=tmp_path, checkpoint_every=1)
    assert_same(fit(engine_name="ray", out=tmp_path, resume=True), fit())


def test_a_head_without_a_gpu_leaves_cuda_to_the_actors(monkeypatch):
    asked, prepare = [], actor.Actor.prepare
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        transport, "session", contextmanager(lambda _, __, device: (yield Resources(1, device == "cuda")))
    )
    monkeypatch.setattr(actor.Actor, "prepare", lambda me, recipe, gpu: asked.append(gpu) or prepare(me, recipe, False))
    assert_same(fit(engine_name="ray", engine_address="auto", device="cuda"), fit())
    assert asked == [True]


def test_a_cluster_without_room_is_not_awaited_for_ever(monkeypatch):
    def pending(reference, timeout):
        time.sleep(timeout)
        raise GetTimeoutError

    monkeypatch.setattr(ray, "get", pending)
    monkeypatch.setattr(pool, "SECONDS_WITHOUT_ACTORS", 0)
    with pytest.raises(fedkeel.Error, match="has had no node with a free CPU"):
        fit(engine_name="ray")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": "0.0"}, "has fedkeel .* and this machine 0.0"),
        ({"kernel": ("cpu", "other")}, "set engine.kernel"),
    ],
)
def test_a_node_that_would_compute_something_else_is_refused(monkeypatch, change, complaint):
    recipe = client._ClientFactory
    monkeypatch.setattr(
        client.Payload, "of", partial(lambda of, c: of(replace(c, **change) if type(c) is recipe else c), Payload.of)
    )
    with pytest.raises(fedkeel.Error, match=complaint):
        fit(engine_name="ray")


def test_the_doctor_and_a_studys_checks_start_no_actors(tmp_path, cluster):
    fedkeel.run(experiment_in(tmp_path) | ON_RAY, tmp_path / "run")
    cluster.calls.clear()
    assert "Controls were not possible" not in str(examine(tmp_path / "run").notes)
    mixed = experiment_in(tmp_path, compare={"here": {"engine": {"name": "local"}}}) | ON_RAY
    with pytest.raises(fedkeel.Error, match="all variants need the same engine"):
        fedkeel.compare(mixed, ["fedavg", "here"])
    assert not cluster.calls


def test_a_node_without_the_studys_folder_says_so(tmp_path):
    with pytest.raises(fedkeel.Error, match=r"cannot see .*elsewhere\. .* a disk that all nodes share"):
        Cluster(1, resources=Resources(1, False), folder=tmp_path / "elsewhere")._on_a_node(0, list)


@given(
    st.sampled_from([torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64]),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([lambda t: t, lambda t: t.transpose(0, -1), lambda t: t.expand(2, *t.shape), torch.conj]),
)
def test_any_tensor_arrives_as_it_left(dtype, shape, view):
    tensor = view((torch.arange(math.prod(shape)) % 5).to(dtype).reshape(shape))
    parcel = ray.cloudpickle.loads(ray.cloudpickle.dumps(Payload.of([tensor, tensor, np.arange(10_000)])))
    first, second, array = parcel.opened(torch.device("cpu"))
    assert first is second and first.dtype == dtype and torch.equal(first, tensor)
    assert array.tolist() == list(range(10_000))
    first.zero_()
    assert torch.equal(parcel.opened(torch.device("cpu"))[0], tensor)
