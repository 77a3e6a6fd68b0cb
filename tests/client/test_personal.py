"""Personal layers, Ditto, and clients that are left out."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fedkeel
from fedkeel.config import catalogue
from support import affine, assert_same_bits, blobs, experiment_in, flat, mlp, scalars

WITH_A_SERVER = [
    name
    for name, kind in catalogue.algorithms().items()
    if "model.personal" not in kind().traits().ignores and name != "fedbn"
]


def by_hand(model, clients, rounds, mu):
    """FedProx on the first layer, with full batches. The last layer is each client's own, and is not pulled."""
    own = [copy.deepcopy(model) for _ in clients]
    weights = [len(y) / sum(len(y) for _, y in clients) for _, y in clients]
    for _ in range(rounds):
        for net, (x, y) in zip(own, clients, strict=True):
            anchor, optimiser = flat(net[0]), torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
            for _ in range(3):
                optimiser.zero_grad()
                away = torch.cat([p.flatten() for p in net[0].parameters()]) - anchor
                loss = nn.functional.cross_entropy(net(torch.tensor(x)), torch.tensor(y))
                (loss + mu / 2 * away.square().sum()).backward()
                optimiser.step()
        mean = sum(weight * flat(net[0]) for weight, net in zip(weights, own, strict=True))
        for net in own:
            nn.utils.vector_to_parameters(mean.clone(), net[0].parameters())
    return own


@pytest.mark.parametrize("mu", [0.0, 2.0])
@pytest.mark.parametrize("kernel", ["auto", "loop"])
def test_personal_layers_train_with_the_rest_and_are_never_sent(kernel, mu):
    clients, local = blobs([9, 14]), {"local_lr": 0.1, "local_steps": 3, "local_batch_size": 20, "local_momentum": 0.5}
    result = fedkeel.fit(
        mlp(), clients, fedkeel.FedProx(mu=mu), rounds=2, model_personal=["2.*"], engine_kernel=kernel, **local
    )
    for ours, theirs in zip(result.models.values(), by_hand(mlp(), clients, 2, mu), strict=True):
        torch.testing.assert_close(flat(ours), flat(theirs))
    assert result.history[0]["bytes_up"] == result.history[0]["bytes_down"] == 2 * 4 * (6 * 16 + 16)


@pytest.mark.parametrize("name", WITH_A_SERVER)
def test_every_algorithm_learns_contradictory_labels_with_a_personal_head(name):
    *clients, test = blobs([60, 60, 90])
    clients[1], tests = (clients[1][0], (clients[1][1] + 1) % 3), [test, (test[0], (test[1] + 1) % 3)]
    settings = {"rounds": 6 if name in ("ifca", "diloco") else 3, "local_lr": 0.01 if name == "diloco" else 0.2}
    runs = [
        fedkeel.fit(mlp(), clients, name, test=tests, model_personal=["2"], engine_kernel=kernel, **settings)
        for kernel in ("auto", "loop")
    ]
    assert runs[0].final["test_accuracy_worst"] > 0.8
    torch.testing.assert_close(*(flat(run.models["1"]) for run in runs), atol=2e-3, rtol=0)


def test_a_personal_norm_layer_keeps_its_statistics_and_the_others_are_averaged():
    model = mlp(nn.BatchNorm1d(16), nn.Linear(16, 16), nn.BatchNorm1d(16))
    one, other = fedkeel.fit(model, blobs([20, 30]), "scaffold", rounds=2, model_personal=["1"]).models.values()
    assert not torch.equal(one[1].running_mean, other[1].running_mean)
    assert_same_bits(one[3].state_dict(), other[3].state_dict())


def test_personal_models_are_saved_resumed_and_used_for_prediction(tmp_path):
    model = {"hidden": [8], "personal": ["3.*"]}
    experiment = experiment_in(tmp_path, model=model, algorithm={"name": "ssf"}, clients={"per_round": 2})
    fedkeel.run(experiment | {"rounds": 2}, tmp_path / "run")
    fedkeel.run(experiment, tmp_path / "run", resume=True)
    loaded, unbroken, x = fedkeel.load(tmp_path / "run"), fedkeel.run(experiment), blobs([50])[0][0]
    for client, own in unbroken.models.items():
        assert_same_bits(loaded.models[client].state_dict(), own.state_dict())
        assert loaded.predict(x, client=client)["prediction"].to_pylist() == own(torch.tensor(x)).argmax(1).tolist()


@pytest.mark.parametrize(
    ("patterns", "complaint"), [(["head.*"], "matches no .* 0.weight"), (["*"], "nothing to share")]
)
def test_patterns_that_cannot_be_meant_are_refused(patterns, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        fedkeel.fit(mlp(), blobs([9, 9]), rounds=1, model_personal=patterns)


def test_ditto_reaches_its_closed_form(tmp_path):
    # The global model goes to 2, and each personal one to (own + lam 2) / (1 + lam).
    result = affine(scalars(tmp_path, [1.0, 1.0], [0.0, -4.0]), {"name": "ditto", "lam": 3.0}, rounds=60)
    assert [model.item() for model in result.models.values()] == pytest.approx([1.5, 2.5])


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "admm", "gossip"])
def test_an_excluded_client_might_as_well_not_be_there(name):
    clients = dict(zip("abcd", blobs([20, 30, 25, 40]), strict=True))
    settings = {"rounds": 3, "clients_per_round": 2, "data_test_fraction": 0.2}
    excluded = fedkeel.fit(
        mlp(), clients | {"b": (clients["b"][0] * np.nan, clients["b"][1])}, name, clients_exclude=["b"], **settings
    )
    absent = fedkeel.fit(mlp(), {key: clients[key] for key in "acd"}, name, **settings)
    assert excluded.summary["final"].pop("test_worst_client") == absent.summary["final"].pop("test_worst_client")
    assert excluded.final == pytest.approx(absent.final, rel=1e-5)


def test_a_tied_weight_is_personal_under_either_of_its_names():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
    model[1].weight = model[0].weight
    one, other = fedkeel.fit(model, blobs([20, 30]), rounds=1, model_personal=["1.weight"]).models.values()
    assert not torch.equal(one[1].weight, other[1].weight)
