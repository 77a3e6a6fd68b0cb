"""A step's random numbers are those of the seeded global generator, which it leaves alone."""

import threading

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional

from fedkeel.core import own_generator, streams
from fedkeel.core.dispatch import CallWriteWatch, PrivateGenerator, WriteWatch, backward
from support import seeded

X = torch.linspace(0.1, 0.9, 24).view(2, 3, 4)
LSTM, ATTENTION = seeded(lambda: (nn.LSTM(4, 4, 2, dropout=0.5), nn.MultiheadAttention(4, 2, 0.5)))


def in_a_backward_pass():
    x = X.clone().requires_grad_()
    x.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
    backward(x.sum())
    return x.grad


DRAWS = [
    lambda: torch.rand(5),
    lambda: torch.randn(40, dtype=torch.float64),
    lambda: torch.randint(9, (5,)),
    lambda: torch.randint_like(X, 9),
    lambda: torch.randperm(9),
    lambda: torch.rand(5, out=torch.empty(5)),
    lambda: torch.normal(X, 2.0),
    lambda: torch.normal(0.0, 1.0, (3,)),
    lambda: X.bernoulli(),
    lambda: X.bernoulli(0.3),
    lambda: X[0].multinomial(2),
    lambda: torch.poisson(X),
    lambda: X.clone().cauchy_().log_normal_().geometric_(0.5).random_(7) + X.clone().exponential_(),
    lambda: torch.native_dropout(X, 0.5, True)[0],
    lambda: functional.alpha_dropout(X, 0.5, True),
    lambda: functional.rrelu(-X, training=True),
    lambda: functional.gumbel_softmax(X),
    lambda: functional.fractional_max_pool2d(X, 1, (2, 2)),
    lambda: distributions.Beta(X, X).sample() + distributions.Gamma(X, X).sample(),
    lambda: distributions.Binomial(9, X).sample(),
    lambda: torch.vmap(torch.randn_like, randomness="different")(X),
    lambda: torch.rand(5, generator=torch.Generator().manual_seed(1)),
    lambda: LSTM(X)[0],
    lambda: ATTENTION(X, X, X, need_weights=False)[0],
    in_a_backward_pass,
]


def test_it_draws_what_the_global_generator_would():
    assert own_generator.is_available()
    with streams.global_streams(7):
        expected = [draw() for draw in DRAWS]
    before = torch.get_rng_state()
    with own_generator.OwnGenerator(7):
        found = [draw() for draw in DRAWS]
    assert [torch.equal(*pair) for pair in zip(found, expected, strict=True)] == [True] * len(DRAWS)
    assert torch.equal(torch.get_rng_state(), before)


def test_other_threads_and_inner_seeds_keep_their_own_numbers():
    def expected(key):
        return torch.rand(3, generator=torch.Generator().manual_seed(key >> 1))

    assert own_generator.is_available()
    found = []
    with streams.global_streams(2), own_generator.OwnGenerator(4):
        thread = threading.Thread(target=lambda: found.append(torch.rand(3)))
        thread.start()
        thread.join()
        for inner in PrivateGenerator(6), own_generator.OwnGenerator(8):
            with inner:
                found.append(torch.rand(3))
        found.append(torch.rand(3))
    assert all(map(torch.equal, found, map(expected, [2, 6, 8, 4])))


def from_a_hook(weight):
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: weight.data.zero_() is None or None)
    backward(x.sum())


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data[0].mul_(2),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: weight.__iadd__(1),
        lambda weight: torch.add(weight, 1, out=weight),
        lambda weight: functional.relu(weight, True),
        lambda weight: functional.embedding(torch.tensor([0]), weight, max_norm=0.1),
        lambda weight: torch._foreach_mul_([weight], 2),
        lambda weight: torch.ops.aten.add_.Scalar(weight, 1),
        nn.init.normal_,
        from_a_hook,
    ],
)
def test_a_write_to_a_frozen_weight_is_seen_before_it_happens(write):
    def refuse(name):
        raise LookupError(name)

    weight = -torch.ones(2, 2)
    with pytest.raises(LookupError), CallWriteWatch(WriteWatch([("weight", weight)], refuse)):
        write(weight)
    assert weight.eq(-1).all()
