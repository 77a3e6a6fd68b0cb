"""FedAvg as anyone would write it, on `copy.deepcopy` and `torch.optim`. It is what training has to equal."""

import copy

import torch
from torch.nn import functional as F

import fedkeel


def fedavg(model, clients, rounds, steps, optimiser, loss=F.cross_entropy, prepare=lambda copied: None):
    """Each step is on all of a client's rows. `prepare` puts back what `deepcopy` drops: hooks on parameters."""
    model, total = copy.deepcopy(model), sum(len(y) for _, y in clients)
    for _ in range(rounds):
        states = []
        for x, y in clients:
            prepare(local := copy.deepcopy(model).train())
            stepper = optimiser(local.parameters())
            for _ in range(steps):
                stepper.zero_grad()
                loss(local(x.clone()), y).backward()
                stepper.step()
            states.append((len(y) / total, local.state_dict()))
        model.train().load_state_dict({name: _mean([(w, s[name]) for w, s in states]) for name in model.state_dict()})
    return model


def _mean(weighted):
    if weighted[0][1].is_floating_point():
        return sum(weight * tensor for weight, tensor in weighted)
    return torch.stack([tensor for _, tensor in weighted]).amax(0)


OPTIMISERS = {
    "sgd": (lambda p: torch.optim.SGD(p, 0.05), {}),
    "decay": (lambda p: torch.optim.SGD(p, 0.05, weight_decay=0.1), {"local_weight_decay": 0.1}),
    "momentum": (lambda p: torch.optim.SGD(p, 0.05, 0.9), {"local_momentum": 0.9}),
}


def assert_trains_as_pytorch(model, clients, optimiser="sgd", loss=None, prepare=lambda _: None, steps=3, **settings):
    """To within a thousandth of each tensor's move, beside rounding. Returns fedkeel's result."""
    make, keys = OPTIMISERS[optimiser]
    expected = fedavg(model, clients, 2, steps, make, loss or F.cross_entropy, prepare).state_dict()
    prepare(given := copy.deepcopy(model))
    start = copy.deepcopy(given.state_dict())
    settings = {"rounds": 2, "local_steps": steps, "local_batch_size": 10**6, "local_lr": 0.05} | keys | settings
    result = fedkeel.fit(given, clients, loss=loss, **settings)
    torch.testing.assert_close(given.state_dict(), start, rtol=0, atol=0)
    found = copy.deepcopy(result.model).train().state_dict()
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        error, move = ((other.double() - tensor.double()).norm() for other in (found[name], start[name]))
        assert error <= 1e-3 * move.nan_to_num(0, 0) + 2e-6 * (1 + tensor.double().norm()), (
            f"{name}, by {result.summary['kernel']}"
        )
    return result
