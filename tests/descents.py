"""Random calls of `local.descend` in the C kernel, held against torch.optim in float64."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import fedkeel
from fedkeel.core.algorithm import Algorithm, Reply
from fedkeel.core.state import State
from fedkeel.core.traits import Traits

OPTIMISERS = {
    "sgd": (torch.optim.SGD, {}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "nesterov": (torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
    "adam": (torch.optim.Adam, {"betas": [0.8, 0.9]}),
    "adamw": (torch.optim.AdamW, {}),
}
LR, STEPS, ROUNDS = 0.01, 3, 2


def assert_is_torch_optim(model, clients, optimiser, rng):
    """Each step takes all of a client's rows, so that the order of its batches does not matter."""
    kind, options = OPTIMISERS[optimiser]
    options = options | {"lr": LR, "weight_decay": rng.choice([0, 0.5])}
    clip = rng.choice([None, None, 0.2])
    keeps_state = optimiser != "sgd" and rng.random() < 0.5
    names = [name for name, _ in model.named_parameters()]
    only = rng.choice([names, names, rng.sample(names, rng.randint(1, len(names)))])
    rates = [rng.choice([1, 1, 0.3]) for _ in names]
    pull = rng.choice([0, 2.0])
    size = sum(parameter.numel() for parameter in model.parameters())
    noise = 0.02 * torch.randn(3, len(clients), size, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    initial = nn.utils.parameters_to_vector(model.parameters()).detach()
    given = {"start": initial + noise[0], "anchor": initial + noise[1], "shift": noise[2]}
    # Each is a client's own, shared by all, or absent.
    shared = {name: rng.random() < 0.5 for name in given}
    given = {name: rows for name, rows in given.items() if name == "start" or rng.random() < 0.6}
    found = {}

    class Descending(Algorithm):
        def traits(self):
            return Traits(needs=("phases",))

        def client(self, local, mine, message):
            ids = [int(each) for each in local.ids]
            vectors = {name: rows[0 if shared[name] else ids] for name, rows in given.items()}
            moves = local.descend(**vectors, pull=pull, rates=rates, only=only)
            for client, norm, move in zip(ids, moves.norms(), moves.dense(), strict=True):
                found[client, local.context.round] = move.clone(), norm
            return Reply(updates={"dx": moves})

        def round(self, server, cohort):
            return State(x=server.x + cohort.aggregate(server).dx)

    local = options | {"optimizer": optimiser if "adam" in optimiser else "sgd", "steps": STEPS}
    local |= {"batch_size": max(len(y) for _, y in clients), "clip": clip, "keep_state": keeps_state or None}
    settings = {f"local_{key}": value for key, value in local.items() if value is not None}
    fedkeel.fit(model, clients, Descending(), rounds=ROUNDS, engine_kernel="compiled", **settings)

    for client, (x, y) in enumerate(clients):
        own = copy.deepcopy(model).double()
        vectors = {name: rows[0 if shared[name] else client].double() for name, rows in given.items()}
        start = vectors["start"]
        trained = [(p, rate) for (name, p), rate in zip(own.named_parameters(), rates, strict=True) if name in only]
        # Clipping covers weight decay, so unless that is decoupled it is part of the loss here.
        decay = 0 if optimiser == "adamw" else options["weight_decay"]
        for round in range(1, ROUNDS + 1):
            nn.utils.vector_to_parameters(start.clone(), own.parameters())
            if round == 1 or not keeps_state:
                groups = [{"params": [p], "lr": LR * rate} for p, rate in trained]
                stepper = kind(groups, **options | {"weight_decay": options["weight_decay"] - decay})
            for _ in range(STEPS):
                own.zero_grad()
                w = nn.utils.parameters_to_vector(own.parameters())
                loss = F.cross_entropy(own(torch.tensor(x).double()), torch.tensor(y)) + decay / 2 * w.square().sum()
                loss += (
                    pull / 2 * (w - vectors.get("anchor", start)).square().sum() + (vectors.get("shift", 0) * w).sum()
                )
                loss.backward()
                nn.utils.clip_grad_norm_([p for p, _ in trained], clip or torch.inf)
                stepper.step()
            expected = nn.utils.parameters_to_vector(own.parameters()).detach() - start
            move, norm = found[client, round]
            # Adam magnifies the rounding of a gradient that is nearly zero.
            tolerance = 3e-3 if "adam" in optimiser else 1e-4
            assert (move - expected).norm() <= tolerance * expected.norm() + 3e-7 * start.norm()
            torch.testing.assert_close(norm, move.double().norm().float())
