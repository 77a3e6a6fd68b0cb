"""The baselines that papers compare with, against plain PyTorch. Every step is on all of a client's rows."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedkeel
from support import blobs, flat, mlp

ROUNDS, STEPS, LR, MOMENTUM = 3, 2, 0.1, 0.5
SETTINGS = {"rounds": ROUNDS, "local_steps": STEPS, "local_batch_size": 100, "local_lr": LR, "local_weight_decay": 0.01}


def skewed():
    """The first client lacks a class."""
    clients = [(torch.from_numpy(x).double(), torch.from_numpy(y)) for x, y in blobs([16, 9, 12])]
    x, y = clients[0]
    return [(x[y != 1], y[y != 1]), *clients[1:]]


CLIENTS = skewed()
SHARES = [len(y) / sum(len(y) for _, y in CLIENTS) for _, y in CLIENTS]


def network(*between):
    return mlp(*between, width=8).double()


def fit(model, algorithm, **settings):
    momentum = {} if algorithm == "diloco" else {"local_momentum": MOMENTUM}
    return fedkeel.fit(model, CLIENTS, algorithm, **SETTINGS | momentum | settings)


def trained(model, loss, parameters=None, steps=STEPS):
    model = copy.deepcopy(model).train()
    stepper = torch.optim.SGD((parameters or (lambda m: m))(model).parameters(), LR, MOMENTUM, weight_decay=0.01)
    for _ in range(steps):
        stepper.zero_grad()
        loss(model).backward()
        stepper.step()
    return model


def plain(client):
    x, y = CLIENTS[client]
    return lambda model: F.cross_entropy(model(x), y)


def mean_state(models, shares=SHARES):
    states = [model.state_dict() for model in models]
    return {
        key: sum(share * state[key] for share, state in zip(shares, states, strict=True)) / sum(shares)
        if states[0][key].is_floating_point()
        else states[0][key]
        for key in states[0]
    }


def averaged(model, train):
    """`train(global model, client)` gives that client's model."""
    model = copy.deepcopy(model)
    for _ in range(ROUNDS):
        model.load_state_dict(mean_state([train(model.eval(), client) for client in range(len(CLIENTS))]))
    return model


def assert_same(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)


def assert_bytes(result, up, down):
    """For each client, in numbers of 8 bytes."""
    assert {(line["bytes_up"], line["bytes_down"]) for line in result.history} == {(24 * up, 24 * down)}


D = len(flat(network()))


def test_moon():
    last = {}

    def train(shared, client):
        x, y = CLIENTS[client]
        with torch.no_grad():
            positive, negative = shared[:-1](x), last.get(client, shared)[:-1](x)

        def loss(model):
            h = model[:-1](x)
            cosines = torch.stack([F.cosine_similarity(h, positive), F.cosine_similarity(h, negative)], 1)
            return F.cross_entropy(model[-1](h), y) + 2 * F.cross_entropy(cosines / 0.3, torch.zeros_like(y))

        last[client] = trained(shared, loss)
        return last[client]

    result = fit(network(), fedkeel.Moon(mu=2.0, temperature=0.3))
    assert_same(result.model, averaged(network(), train))
    assert_bytes(result, D, D)


@pytest.mark.parametrize("kernel", ["loop", "stack"])
def test_fedsam(kernel):
    def train(shared, client):
        model = copy.deepcopy(shared)
        stepper = torch.optim.SGD(model.parameters(), LR, MOMENTUM, weight_decay=0.01)
        for _ in range(STEPS):
            slopes = torch.autograd.grad(plain(client)(model), list(model.parameters()))
            norm = torch.cat([slope.flatten() for slope in slopes]).norm()
            uphill = copy.deepcopy(model)
            for parameter, slope in zip(uphill.parameters(), slopes, strict=True):
                parameter.data += 0.2 * slope / norm
            slopes = torch.autograd.grad(plain(client)(uphill), list(uphill.parameters()))
            for parameter, slope in zip(model.parameters(), slopes, strict=True):
                parameter.grad = slope
            stepper.step()
        return model

    result = fit(network(), fedkeel.FedSAM(rho=0.2), engine_kernel=kernel)
    assert_same(result.model, averaged(network(), train))
    assert_bytes(result, D, D)


@pytest.mark.parametrize("log_probabilities", [False, True])
def test_fedlc(log_probabilities):
    def train(shared, client):
        x, y = CLIENTS[client]
        counts = torch.tensor([max(int((y == label).sum()), 1e-8) for label in range(3)], dtype=torch.float64)
        return trained(shared, lambda model: F.cross_entropy(model(x) - 0.7 * counts**-0.25, y))

    model = network().append(nn.LogSoftmax(1)) if log_probabilities else network()
    result = fit(model, "fedlc", algorithm_tau=0.7, loss=F.nll_loss if log_probabilities else None)
    assert_same(result.model, averaged(network(), train))
    assert_bytes(result, D, D)


def test_fedntd_with_batch_norm():
    def train(shared, client):
        x, y = CLIENTS[client]
        wrong = ~F.one_hot(y, 3).bool()
        teacher = (shared(x).detach()[wrong].view(-1, 2) / 2).softmax(1)

        def loss(model):
            logits = model(x)
            student = (logits[wrong].view(-1, 2) / 2).softmax(1)
            return F.cross_entropy(logits, y) + 3 * 4 * (teacher * (teacher / student).log()).sum(1).mean()

        return trained(shared, loss)

    model = network(nn.BatchNorm1d(8))
    assert_same(fit(model, fedkeel.FedNTD(beta=3.0, temperature=2.0)).model, averaged(model, train))


def with_personal(model, is_personal, train):
    """Each client's final model."""
    models = [copy.deepcopy(model) for _ in CLIENTS]
    for _ in range(ROUNDS):
        models = [train(own, client) for client, own in enumerate(models)]
        shared = {key: value for key, value in mean_state(models).items() if not is_personal(key)}
        for own in models:
            own.load_state_dict(shared, strict=False)
    return models


def assert_each_same(result, models):
    for client, expected in enumerate(models):
        assert_same(result.models[str(client)], expected)


def test_fedper():
    result = fit(network(), "fedper")
    assert_each_same(result, with_personal(network(), lambda key: key[0] == "2", lambda m, i: trained(m, plain(i))))
    assert_bytes(result, D - 27, D - 27)


@pytest.mark.parametrize("kernel", ["loop", "stack"])
def test_fedrep(kernel):
    def train(model, client):
        model = trained(model, plain(client), lambda m: m[-1], steps=3)
        return trained(model, plain(client), lambda m: m[:-1])

    result = fit(network(), fedkeel.FedRep(head_epochs=3), engine_kernel=kernel)
    assert_each_same(result, with_personal(network(), lambda key: key[0] == "2", train))
    assert_bytes(result, D - 27, D - 27)
    assert set(result.records["steps"].to_pylist()) == {STEPS}


@pytest.mark.parametrize("kernel", ["compiled", "stack"])
def test_fedreps_phases_are_the_loops_in_the_fused_kernels(kernel):
    settings = {"rounds": 2, "local_batch_size": 4, "clients_groups": [{"ids": [1], "steps": 9}]}
    fast, slow = (
        fedkeel.fit(mlp(), blobs([30, 9, 21]), fedkeel.FedRep(head_epochs=2), engine_kernel=each, **settings)
        for each in (kernel, "loop")
    )
    for client in "012":
        torch.testing.assert_close(flat(fast.models[client]), flat(slow.models[client]), rtol=0, atol=1e-5)


@pytest.mark.parametrize("affine", [True, False])
def test_fedbn(affine):
    model = network(nn.BatchNorm1d(8, affine=affine))
    result = fit(model, "fedbn")
    assert_each_same(result, with_personal(model, lambda key: key[0] == "1", lambda m, i: trained(m, plain(i))))
    assert_bytes(result, D, D)


def test_fedproto():
    models, prototypes = [network() for _ in CLIENTS], {}

    def loss_of(x, y):
        def loss(model):
            h = model[:-1](x)
            targets = torch.stack([prototypes.get(int(label), row.detach()) for row, label in zip(h, y, strict=True)])
            return F.cross_entropy(model[-1](h), y) + 2 * F.mse_loss(h, targets)

        return loss

    for _ in range(ROUNDS):
        models = [trained(model, loss_of(*rows)) for model, rows in zip(models, CLIENTS, strict=True)]
        features = torch.cat([model[:-1](x) for model, (x, _) in zip(models, CLIENTS, strict=True)]).detach()
        labels = torch.cat([y for _, y in CLIENTS])
        prototypes = {label: features[labels == label].mean(0) for label in range(3)}

    tests = [(torch.from_numpy(x).double(), torch.from_numpy(y)) for x, y in blobs([40, 40, 40], seed=1)]
    result = fit(network(), fedkeel.FedProto(lam=2.0), test=tests)
    right = 0
    for client, (model, (x, y)) in enumerate(zip(models, tests, strict=True)):
        found = result.models[str(client)]
        assert_same(found[:-1], model[:-1])
        nearest = torch.cdist(model[:-1](x), torch.stack([*prototypes.values()])).argmin(1)
        assert torch.equal(found(x).argmax(1), nearest)
        right += int((nearest == y).sum())
    assert result.final["test_accuracy"] == pytest.approx(right / 120)
    # Up go 8 features and a count for each class, and down the prototypes and a byte for each.
    assert (result.history[-1]["bytes_up"], result.history[-1]["bytes_down"]) == (3 * 27 * 8, 3 * (24 * 8 + 3))


def test_ifca():
    starts = []

    class Watched(fedkeel.IFCA):
        def round(self, server, cohort):
            starts.append([cohort.context.initial(draw) for draw in range(3)])
            return super().round(server, cohort)

    result = fit(network(), Watched(clusters=3))
    models = [network() for _ in range(3)]
    torch.testing.assert_close(starts[0][0], flat(network()))
    for model, start in zip(models, starts[0], strict=True):
        nn.utils.vector_to_parameters(start.clone(), model.parameters())

    def choices():
        return [int(np.argmin([plain(client)(model).item() for model in models])) for client in range(3)]

    for _ in range(ROUNDS):
        chosen = choices()
        for cluster in set(chosen):
            members = [client for client in range(3) if chosen[client] == cluster]
            locals_ = [trained(models[cluster], plain(client)) for client in members]
            models[cluster].load_state_dict(mean_state(locals_, [SHARES[client] for client in members]))
    assert_each_same(result, [models[cluster] for cluster in choices()])
    assert_bytes(result, D, 3 * D)


def test_ifca_separates_clients_whose_labels_conflict():
    clients = [(x, (y + i % 2) % 3) for i, (x, y) in enumerate(blobs([40] * 6))]
    ifca, fedavg = (
        fedkeel.fit(mlp(), clients, name, rounds=25, data_test_fraction=0.25) for name in ("ifca", "fedavg")
    )
    assert ifca.final["test_accuracy"] > 0.9 > 0.7 > fedavg.final["test_accuracy"]


def test_feddf_with_batch_norm(tmp_path):
    public = torch.from_numpy(blobs([20], seed=2)[0][0]).double()
    np.save(tmp_path / "public.npy", public.numpy())
    start = network(nn.BatchNorm1d(8))
    model = copy.deepcopy(start)
    for _ in range(ROUNDS):
        teachers = [trained(model, plain(client)).eval() for client in range(3)]
        target = torch.stack([teacher(public) for teacher in teachers]).mean(0).softmax(1).detach()
        model.eval().load_state_dict(mean_state(teachers))
        stepper = torch.optim.Adam(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(stepper, 4)
        for _ in range(4):
            stepper.zero_grad()
            F.cross_entropy(model(public), target).backward()
            stepper.step()
            schedule.step()

    result = fit(start, fedkeel.FedDF(distil_steps=4, distil_lr=0.01), server_public_rows=tmp_path / "public.npy")
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), rtol=0, atol=1e-7)
    assert_bytes(result, D + 16 + 17, D + 16 + 17)


def test_diloco():
    model = network()
    outer = torch.optim.SGD(model.parameters(), 0.7, 0.9, nesterov=True)
    workers = [network() for _ in CLIENTS]
    inner = [torch.optim.AdamW(worker.parameters(), 0.02) for worker in workers]
    for _ in range(ROUNDS):
        for client, (worker, stepper) in enumerate(zip(workers, inner, strict=True)):
            worker.load_state_dict(model.state_dict())
            for _ in range(STEPS):
                stepper.zero_grad()
                plain(client)(worker).backward()
                stepper.step()
        mean = mean_state(workers)
        for name, parameter in model.named_parameters():
            parameter.grad = parameter.detach() - mean[name]
        outer.step()

    result = fit(network(), "diloco", local_lr=0.02, local_weight_decay=None)
    assert_same(result.model, model)
    assert_bytes(result, D, D)


def accuracy(model, x, y):
    return float((model(x).argmax(1) == y).double().mean())


def test_fine_tuning_gives_the_personal_and_the_global_score(tmp_path):
    test = tuple(map(torch.from_numpy, blobs([60], seed=1)[0]))
    test = test[0].double(), test[1]
    result = fit(network(), "fedavg", fine_tuning_steps=4, test=test, out=tmp_path / "run")
    shared = averaged(network(), lambda model, client: trained(model, plain(client)))
    tuned = [trained(shared, plain(client), steps=4) for client in range(3)]
    for opened in result, fedkeel.load(tmp_path / "run", network()):
        assert_same(opened.model, shared)
        assert_each_same(opened, tuned)
    assert result.final["global_test_accuracy"] == pytest.approx(accuracy(shared, *test))
    assert result.final["test_accuracy"] == pytest.approx(np.mean([accuracy(model, *test) for model in tuned]))
    assert_bytes(result, D, D)


def test_fedproto_never_predicts_a_class_without_a_prototype():
    result = fedkeel.fit(network(), CLIENTS[:1], "fedproto", rounds=2, test=CLIENTS[1])
    assert 1 not in result.models["0"](CLIENTS[1][0]).argmax(1)
    assert result.final["test_loss"] < 20


def test_a_client_whose_fine_tuning_fails_is_named():
    clients = [*CLIENTS[:2], (CLIENTS[2][0].index_fill(0, torch.tensor(0), torch.nan), CLIENTS[2][1])]
    with pytest.warns(fedkeel.RunWarning) as caught:
        fedkeel.fit(network(), clients, rounds=1, fine_tuning_epochs=1, test=CLIENTS[0])
    assert any("after fine-tuning at 1 client (2)" in str(each.message) for each in caught)


def test_dittos_global_score_is_fedavgs():
    ditto, fedavg = (fit(network(), name, data_test_fraction=0.3) for name in ("ditto", "fedavg"))
    assert ditto.final["global_test_loss"] == pytest.approx(fedavg.final["test_loss"])
    assert_same(ditto.model, fedavg.model)


@pytest.mark.parametrize(
    ("model", "algorithm", "settings", "complaint"),
    [
        (nn.Linear(6, 3), "moon", {}, "cannot be moon here: it needs a layer that trains before the head"),
        (mlp(), "fedbn", {}, "cannot be fedbn here: the model has no layer"),
        (mlp(), "fedper", {"algorithm_head": "fc"}, "algorithm.head should name a layer that runs, and 'fc' is none"),
        (mlp(outputs=1), "fedlc", {"loss": "mse"}, "it needs one class label for each row"),
        (mlp(), "fedlc", {"server_tau": 2.0}, "Did you mean algorithm.tau"),
        (mlp(), "fedproto", {"algorithm_head": "1"}, "should be a Linear layer with a bias"),
        (mlp().append(nn.Tanh()), "fedproto", {}, "its output should be the model's logits"),
        (mlp(), "fedavg", {"server_public_rows": "x.npy"}, "server.public_rows would be ignored"),
        (mlp(), "feddf", {"server_public_rows": "nowhere.npy"}, "nowhere.npy"),
        (mlp(), "feddf", {"aggregator_name": "median"}, "would get past the rule"),
        (mlp(), "fedavg", {"fine_tuning_steps": 1, "early_stopping_patience": 2}, "cannot be used with fine_tuning"),
    ],
)
def test_what_an_algorithm_cannot_work_with_is_refused(model, algorithm, settings, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        fedkeel.fit(model, CLIENTS, algorithm, rounds=1, **settings)
