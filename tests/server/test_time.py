"""The simulated clock against closed forms, and `fedbuff` against a plain event loop."""

import heapq
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fedkeel
from fedkeel.errors import DataError, ExperimentError, RunFolderError
from support import assert_same_bits, blobs, experiment_in, normed_model, untimed

pytestmark = pytest.mark.filterwarnings("ignore::fedkeel.RunWarning")

HOUR = 3600
EXPONENTIAL = {"seconds_per_step": {"distribution": "exponential", "mean": 1.0, "per": "visit"}}


def timed(clients, groups, algorithm="fedavg", rounds=3, **more):
    """One step for each client, on 28 bytes of model, and no scores."""
    rows = [(x, x[:, :1]) for x, _ in blobs([4] * clients)]
    keys = {"local_steps": 1, "local_lr": 0.01, "engine_kernel": "stack", "evaluate_every": 10**6} | more
    return fedkeel.fit(nn.Linear(6, 1), rows, algorithm, rounds=rounds, loss="mse", clients_groups=groups, **keys)


def clocks(result):
    return [line["clock"] for line in result.history]


def harmonic(n):
    return sum(1 / i for i in range(1, n + 1))


def test_a_round_lasts_its_slowest_clients_download_steps_and_upload():
    groups = [{"seconds_per_step": 0.5, "download_mbps": 1e-4}, {"ids": [2], "steps": 7, "upload_mbps": 2e-5}]
    seconds = 28 * 8 / 100 + 7 * 0.5 + 28 * 8 / 20
    result = timed(3, groups)
    assert clocks(result) == pytest.approx([seconds, 2 * seconds, 3 * seconds])
    assert result.summary["clock"] == clocks(result)[-1]
    assert clocks(timed(3, groups, rounds=1, updates_compress="float16")) == pytest.approx([seconds - 14 * 8 / 20])
    secure = timed(3, groups, rounds=1, updates_secure=True).history[0]
    assert secure["clock"] == pytest.approx(seconds + (secure["bytes_up"] / 3 - 28) * 8 / 20)


def test_time_alone_changes_no_result(tmp_path):
    experiment = experiment_in(tmp_path, rounds=2, clients={"per_round": 3})
    with_clock = fedkeel.run(experiment | {"clients": {"per_round": 3, "groups": [EXPONENTIAL]}})
    plain = fedkeel.run(experiment)
    assert_same_bits(with_clock.weights, plain.weights)
    assert "clock" not in plain.history[0] | plain.summary


@pytest.mark.parametrize(("asked", "kept"), [(10, 10), (13, 10)])
def test_exponential_durations_give_harmonic_numbers(asked, kept):
    more = {"clients_per_round": kept, "clients_over_selection": asked / kept} if asked > kept else {}
    rounds = 300
    result = timed(asked if asked == kept else 20, [EXPONENTIAL], rounds=rounds, **more)
    # The gaps between the arrivals are independent, with means 1/n, 1/(n - 1) and so on.
    error = math.sqrt(sum(1 / i**2 for i in range(asked - kept + 1, asked + 1)) / rounds)
    assert clocks(result)[-1] / rounds == pytest.approx(harmonic(asked) - harmonic(asked - kept), abs=3 * error)
    assert {(line["clients"], line["accepted"], line.get("late", 0)) for line in result.history} == {
        (asked, kept, asked - kept)
    }


def test_a_late_reply_is_as_a_lost_one(tmp_path):
    experiment = experiment_in(tmp_path, algorithm={"name": "scaffold"}, local={"steps": 3})
    groups = [{"seconds_per_step": 0.1}, {"ids": ["elm"], "seconds_per_step": 2.0}]
    ours = fedkeel.run(experiment | {"clients": {"groups": groups, "deadline": 0.3}})
    lost = fedkeel.run(experiment | {"clients": {"groups": [{"ids": ["elm"], "failure_rate": 1.0}]}})
    assert_same_bits(ours.weights, lost.weights)
    assert clocks(ours) == pytest.approx(0.3 * np.arange(1, 7))
    assert {row["client"] for row in ours.records.to_pylist() if row["reason"] == "late"} == {"elm"}
    assert any("nothing from 1 client that never made it: elm" in each for each in ours.summary["warnings"])


def test_clients_are_asked_only_in_their_hours_and_cut_off_at_their_end():
    groups = [{"seconds_per_step": 1.5 * HOUR, "hours": [22, 2]}, {"ids": [0, 1], "hours_shift": 8}]
    result = timed(4, groups, rounds=6)
    assert [clock / HOUR for clock in clocks(result)] == [1.5, 2, 7.5, 9, 10, 23.5]
    records = result.records.to_pylist()
    assert [(row["client"], row["reason"]) for row in records[:6:2]] == [("2", None), ("2", "late"), ("0", None)]


def test_a_fraction_is_exact_and_a_clients_own_speed_stays():
    slow = [{"seconds_per_step": 1.0}, {"fraction": 0.2, "seconds_per_step": 20.0}]
    assert [line["late"] for line in timed(20, slow, clients_deadline=5.0).history] == [4, 4, 4]
    lognormal = {"seconds_per_step": {"distribution": "lognormal", "median": 2.0, "sigma": 0.5}}
    one_sigma = timed(400, [lognormal], rounds=2, clients_deadline=2 * math.exp(0.5)).history
    assert one_sigma[0]["late"] == one_sigma[1]["late"] == pytest.approx(400 * 0.1587, abs=22)


def test_fedbuff_with_equal_clients_and_a_full_buffer_is_fedavg():
    clients = blobs([20] * 9)
    model = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))
    keys = {"rounds": 4, "clients_per_round": 4, "clients_groups": [{"seconds_per_step": 0.1}]}
    ours = fedkeel.fit(model, clients, "fedbuff", algorithm_buffer=4, **keys)
    theirs = fedkeel.fit(model, clients, "fedavg", **keys)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=1e-6, atol=1e-7)
    assert clocks(ours) == pytest.approx(clocks(theirs))
    assert ours.summary["kernel"] == theirs.summary["kernel"]


def plain_fedbuff(model, rows, speeds, buffer, steps, lr):
    """All clients are always busy, and no two arrive together. Each keeps a bias of its own."""
    x = model.weight.detach().double().clone()
    biases = [model.bias.detach().double().clone() for _ in rows]
    queue = [(speed, client, 0, x) for client, speed in enumerate(speeds)]
    heapq.heapify(queue)
    total, arrivals, version = 0, 0, 0
    while True:
        now, client, downloaded, start = heapq.heappop(queue)
        inputs, targets = (torch.as_tensor(part).double() for part in rows[client])
        weight, bias = start.clone().requires_grad_(), biases[client].clone().requires_grad_()
        nn.functional.mse_loss(inputs @ weight.T + bias, targets).backward()
        biases[client] = biases[client] - lr * bias.grad
        total = total - lr * weight.grad / math.sqrt(1 + version - downloaded)
        arrivals += 1
        if arrivals % buffer == 0:
            x, total, version = x + total / buffer, 0, version + 1
            if version == steps:
                return x, biases, now
        heapq.heappush(queue, (now + speeds[client], client, version, x))


@settings(max_examples=4, derandomize=True, deadline=None)
@given(buffer=st.integers(1, 6), seed=st.integers(0, 99))
def test_fedbuff_is_the_plain_event_loop_even_if_a_client_arrives_twice(buffer, seed):
    speeds = np.random.default_rng(seed).lognormal(0, 1, 4).tolist()
    rows = [(x, x[:, :1]) for x, _ in blobs([4, 9, 6, 5])]
    model = nn.Linear(6, 1)
    groups = [{"ids": [client], "seconds_per_step": speed} for client, speed in enumerate(speeds)]
    keys = {"local_steps": 1, "local_lr": 0.02, "dtype": "float64", "model_personal": ["bias"], "loss": "mse"}
    ours = fedkeel.fit(model, rows, "fedbuff", rounds=7, algorithm_buffer=buffer, clients_groups=groups, **keys)
    x, biases, clock = plain_fedbuff(model, rows, speeds, buffer, 7, 0.02)
    for client, bias in enumerate(biases):
        torch.testing.assert_close(ours.models[str(client)].state_dict(), {"weight": x, "bias": bias})
    assert clocks(ours)[-1] == pytest.approx(clock)


@pytest.mark.parametrize("kernel", ["compiled", "stack"])
def test_arrivals_from_different_rounds_share_a_block_and_get_the_loops_result(kernel):
    clients = blobs([12, 20, 7, 15] * 3)
    model = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))
    keys = {"rounds": 6, "clients_per_round": 8, "algorithm_buffer": 4, "clients_groups": [EXPONENTIAL]}
    ours, loop = (fedkeel.fit(model, clients, "fedbuff", engine_kernel=each, **keys) for each in (kernel, "loop"))
    torch.testing.assert_close(ours.weights, loop.weights, rtol=1e-4, atol=1e-6)
    assert max(line["staleness"] for line in ours.history) > 1


def test_mean_staleness_and_the_time_between_steps():
    result = timed(60, [EXPONENTIAL], "fedbuff", rounds=200, clients_per_round=21, algorithm_buffer=4)
    assert np.mean([line["staleness"] for line in result.history[20:]]) == pytest.approx((21 - 1) / 4, rel=0.06)
    assert clocks(result)[-1] / 200 == pytest.approx(4 / 21, rel=3 / math.sqrt(800))


def test_fedbuff_waits_for_hours_and_gives_up_on_a_fleet_that_never_answers():
    groups = [{"seconds_per_step": 0.75 * HOUR, "hours": [3, 5]}, {"ids": [0], "hours": [4, 5]}]
    result = timed(2, groups, "fedbuff", rounds=4, algorithm_buffer=1)
    assert [clock / HOUR for clock in clocks(result)] == [3.75, 4.5, 4.75, 27.75]
    never = timed(2, [], "fedbuff", rounds=2, algorithm_buffer=1, clients_failure_rate=1.0)
    assert all(line["skipped"] for line in never.history)


FLEET = [
    {"seconds_per_step": {"distribution": "lognormal", "median": 900.0, "sigma": 0.5, "per": "visit"}},
    {"upload_mbps": {"distribution": "uniform", "low": 1e-5, "high": 1e-4}, "hours": [20, 12]},
    {"hours_shift": {"distribution": "uniform", "low": 0, "high": 6}},
]


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"name": "fedbuff", "buffer": 2}, "updates": {"compress": "topk"}, "server": {"lookahead": 0.5}},
        {"algorithm": {"name": "scaffold"}},
    ],
    ids=["fedbuff", "scaffold"],
)
def test_it_resumes_bit_for_bit_with_work_in_flight(changes, tmp_path):
    clients = {"groups": FLEET, "per_round": 3, "deadline": 3500.0, "failure_rate": 0.2, "sampling": "size"}
    experiment = experiment_in(tmp_path, model=normed_model(tmp_path), clients=clients, horizon=12, **changes)
    experiment |= {"engine": {"kernel": "loop"}, "evaluate_every": 4}
    whole = fedkeel.run(experiment | {"rounds": 12})
    for rounds in (4, 8, 12):
        parts = fedkeel.run(experiment | {"rounds": rounds}, tmp_path / "run", resume=rounds > 4)
    assert_same_bits(parts.weights, whole.weights)
    assert untimed(parts.history) == untimed(whole.history)
    assert any(line.get("late") for line in whole.history)
    assert "simulated time" in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_a_million_clients():
    def make(index):
        x = np.random.default_rng(index).standard_normal((4, 6), np.float32)
        return x, x[:, :1]

    clients = fedkeel.Population(make, np.full(1_000_000, 4))
    groups = [*FLEET[:1], {"hours": [22, 1], "hours_shift": {"distribution": "uniform", "low": 0, "high": 24}}]
    keys = {"rounds": 5, "loss": "mse", "clients_per_round": 200, "clients_groups": groups}
    for algorithm, accepted in (("fedbuff", range(10, 11)), ("fedavg", range(150, 200))):
        history = fedkeel.fit(nn.Linear(6, 1), clients, algorithm, **keys).history
        assert all(line["accepted"] in accepted for line in history)


def test_compare_gives_the_time_to_a_target(tmp_path):
    groups = [{"seconds_per_step": 1.0}, {"ids": ["oak"], "seconds_per_step": 20.0}]
    experiment = experiment_in(tmp_path, clients={"groups": groups}, local={"steps": 5, "lr": 0.2})
    experiment["compare"] = {"buffered": {"algorithm": {"name": "fedbuff", "buffer": 3}}}
    found = fedkeel.compare(experiment, ["fedavg", "buffered", "centralized"], seeds=1, target=0.5)
    variants = found.summary["variants"]
    assert variants["fedavg"]["clock_to_target"] == 100 * variants["fedavg"]["rounds_to_target"]
    assert variants["buffered"]["clock_to_target"] == 5 * variants["buffered"]["rounds_to_target"]
    assert "time to 0.5" in str(found)


CLEAN = "client,seconds_per_step,upload_mbps,from_hour,to_hour\n0,1.5,,,\n1,2.25,0.001,22.5,6\n2,0.5,,,\n"
AS_SAVED = (
    "\ufeffOur fleet;;;;;\r\n\r\nClient;Model;Seconds per step;Upload Mbps;From hour;To hour\r\n"
    "2;Pixel;0,5;;;\r\n;;;;;\r\n 1 ;iPhone;2,25;0,001;22:30;06:00\r\n0;Pixel;1,5;;;\r\n"
)


@pytest.mark.parametrize("text", [CLEAN, AS_SAVED], ids=["clean", "as saved"])
def test_a_table_of_profiles(text, tmp_path):
    (tmp_path / "fleet.csv").write_text(text, "utf-8", newline="")
    result = timed(3, [{"ids": [0], "steps": 1}], rounds=1, clients_profiles=tmp_path / "fleet.csv")
    assert clocks(result) == pytest.approx([2.25 + 28 * 8 / 1000])
    assert any("not used: Model" in warning for warning in result.summary["warnings"]) == (text == AS_SAVED)


def test_clients_draw_from_a_table_without_ids_and_a_changed_one_cannot_be_resumed(tmp_path):
    (path := tmp_path / "fleet.csv").write_text("seconds_per_step\n1\n1\n1\n9\n")
    keys = {"clients_profiles": path, "clients_deadline": 2.0, "out": tmp_path / "run", "seed": 0}
    torch.manual_seed(0)
    result = timed(200, [], rounds=1, **keys)
    assert Counter(row["reason"] for row in result.records.to_pylist())["late"] == pytest.approx(50, abs=19)
    path.write_text("seconds_per_step\n1\n1\n1\n8\n")
    torch.manual_seed(0)
    with pytest.raises(RunFolderError, match=r"content of clients\.profiles has changed"):
        timed(200, [], rounds=2, resume=True, **keys)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("client,seconds_per_step\n0,fast\n", 'row 2: seconds_per_step should be a number .*, not "fast"'),
        ("client,upload_mbps\n0,1\n1,0\n", "row 3: upload_mbps should be a number above 0"),
        ("client,seconds_per_step\n7,1\n", 'row 2: there is no client "7"'),
        ("client,seconds_per_step\n1,1\n1,2\n", '"1" in rows 2 and 3'),
        ("client,second_per_step\n1,1\n", "Did you mean seconds_per_step"),
        ("client,seconds_per_step,from_hour\n1,1,22\n", "from_hour and to_hour should both be given"),
        ("id,seconds_per_step\n2,1\n0,9\n", 'the column "id" has ids. Call it client'),
        ("client,seconds_per_step,hours\n1,1,9-17\n", "in two columns, from_hour and to_hour"),
        ("client,colour\n1,red\n", "has none of the columns"),
    ],
)
def test_bad_tables(text, complaint, tmp_path):
    (tmp_path / "fleet.csv").write_text(text)
    with pytest.raises(DataError, match=complaint):
        timed(3, [], clients_profiles=tmp_path / "fleet.csv")


SPEED = {"seconds_per_step": 1.0}


@pytest.mark.parametrize(
    ("algorithm", "groups", "keys", "reason"),
    [
        ("fedavg", [], {"clients_deadline": 1.0}, "no client takes any time"),
        ("fedavg", [SPEED], {"clients_over_selection": 1.3}, "all clients are asked"),
        ("fedavg", [{"seconds_per_step": {"distribution": "lognormal", "mean": 1.0}}], {}, "takes median and sigma"),
        ("fedavg", [{"seconds_per_step": {"distribution": "normal"}}], {}, "Did you mean lognormal"),
        ("fedavg", [SPEED | {"hours": [3, 3]}], {}, "two different hours"),
        ("fedavg", [SPEED], {"privacy_noise": 1.0}, "the clock would tell who was sampled"),
        ("fedsub", [SPEED], {"clients_deadline": 1.0}, "every client takes part"),
        ("gossip", [{"upload_mbps": 1.0}], {}, "between peers is not timed"),
        ("fedbuff", [SPEED | {"ids": [0]}], {}, "gives client 1 no seconds_per_step"),
        ("fedbuff", [], {"aggregator_name": "median"}, "moves from different models"),
        ("fedbuff", [], {"updates_secure": True}, "masks cancel only"),
        ("fedbuff", [], {"privacy_noise": 1.0}, "speed decides who arrives"),
    ],
)
def test_refusals(algorithm, groups, keys, reason):
    with pytest.raises(ExperimentError, match=reason):
        timed(4, groups, algorithm, **keys)
