"""Layers that do more than compute, and a seeded generator of modules made of them. Each keeps a width of 6."""

import itertools
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from support import seeded

WIDTH = 6


class Layer(nn.Linear):
    """A Linear layer with any forward pass `f(self, x, linear)`, and further attributes."""

    def __init__(self, function, **attributes):
        super().__init__(WIDTH, WIDTH)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x, super().forward)


def assigns_weight_data(m, x, linear):
    m.weight.data = torch.renorm(m.weight.data, 2, 0, 0.3)
    return linear(x)


def clamps_through_data(m, x, linear):
    # So wide that it does nothing in the first steps.
    m.bias.data.clamp_(m.low, m.high)
    return linear(x)


def clamps_without_grad(m, x, linear):
    with torch.no_grad():
        m.weight.clamp_(-0.2, 0.2)
    return linear(x)


def replaces_parameter(m, x, linear):
    m.bias = nn.Parameter(0.9 * m.bias.detach() + 0.01)
    return linear(x)


def assigns_buffer_data(m, x, linear):
    if m.training:
        m.mean.data = 0.9 * m.mean + 0.1 * x.detach().mean(0)
    return linear(x - m.mean)


def assigns_slow_buffer(m, x, linear):
    if m.training:
        m.mean = 0.9999 * m.mean + 0.0001 * (1 + x.detach().abs().mean(0))
    return linear(x / m.mean)


def moves_buffer_in_place(m, x, linear):
    if m.training:
        m.mean.lerp_(x.detach().mean(0), 0.001)
    return linear(x - m.mean)


def reads_buffer_by_alias(m, x, linear):
    m.mean.add_(0.01 * x.detach().mean(0))
    return linear(x - m.aliases[0])


def with_alias(layer, name):
    layer.aliases = [getattr(layer, name)]
    return layer


def moves_frozen_parameter(m, x, linear):
    if m.training:
        m.codebook.data.mul_(0.9).add_(0.1 * x.detach().mean(0))
    return linear(x - m.codebook)


def keeps_a_minimum(m, x, linear):
    if m.training:
        m.least.copy_(torch.minimum(m.least, x.detach().amin(0)))
    return linear(x - m.least.clamp(max=0))


def counts_in_a_buffer(m, x, linear):
    m.calls += m.training
    return linear(x) * (2 if m.calls > 4 else 1)


def counts_in_python(m, x, linear):
    m.calls += 1
    return linear(x) * (2 if m.calls > 2 else 1)


def keeps_a_plain_tensor(m, x, linear):
    m.total.add_(x.detach().mean(0))
    return linear(x - 0.1 * m.total)


def keeps_a_maximum_in_place(m, x, linear):
    # It starts so high that only the largest client's rows raise it.
    m.top.copy_(torch.maximum(m.top, x.detach().abs().sum()))
    return linear(x * 300 / m.top)


def keeps_a_maximum_in_a_list(m, x, linear):
    m.tops[0] = torch.maximum(m.tops[0], x.detach().abs().sum())
    return linear(x * 300 / m.tops[0])


def keeps_a_history(m, x, linear):
    m.history.append(1)
    return linear(x) / len(m.history)


def initialises_from_data(m, x, linear):
    if not m.ready:
        m.bias.data.copy_(-x.detach().mean(0))
        m.ready.fill_(1)
    return linear(x)


def grows_a_cache(m, x, linear):
    if len(m.cache) < len(x):
        m.cache = torch.ones(len(x), 1)
    return linear(x * m.cache[: len(x)])


def hooks_an_activation(m, x, linear):
    if (h := linear(x)).requires_grad:
        h.register_hook(lambda gradient: gradient.clamp(-0.002, 0.002))
    return h


def hooks_large_batches(m, x, linear):
    if len(h := linear(x)) > 20 and h.requires_grad:
        h.register_hook(torch.zeros_like)
    return h


def thaws_later(m, x, linear):
    m.calls += 1
    m.bias.requires_grad_(m.calls > 1)
    return linear(x)


def under_autocast(m, x, linear):
    with torch.autocast("cpu", torch.bfloat16):
        return linear(x).float()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class KeepsNormFixed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


class MergesForEvaluation(nn.Linear):
    """As the first LoRA library does."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.weight.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, WIDTH) / 4), nn.Parameter(torch.randn(WIDTH, 2) / 4)
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * self.up.data @ self.down.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


class TwoNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.block = nn.Sequential(self.layer, nn.LayerNorm(WIDTH), self.layer)

    def forward(self, x):
        return self.block(x)


def hooked(register, hook):
    layer = nn.Linear(WIDTH, WIDTH)
    getattr(layer, register)(hook)
    return layer


def pruned():
    layer = prune.l1_unstructured(nn.Linear(WIDTH, WIDTH), "weight", 0.5)
    layer.weight = layer.weight.detach()
    return layer


def buffer(value):
    return nn.Buffer(torch.full((WIDTH,), value))


def on_gradient(register, hook):
    """`deepcopy` drops such a hook, so `put_back_hooks` reads it off the layer."""
    layer = nn.Linear(WIDTH, WIDTH)
    layer.wanted_hook = register, hook
    return layer


def put_back_hooks(module):
    for layer in module.modules():
        if hasattr(layer, "wanted_hook"):
            getattr(layer.weight, layer.wanted_hook[0])(layer.wanted_hook[1])


def mask_rows(parameter):
    parameter.grad[:3] = 0


def clamped_late():
    layer = Layer(clamps_through_data, low=-0.004, high=0.004)
    nn.init.zeros_(layer.bias)
    return layer


AWKWARD = {
    "assigns weight.data": lambda: Layer(assigns_weight_data),
    "clamps through data, later": clamped_late,
    "clamps without grad": lambda: Layer(clamps_without_grad),
    "replaces a parameter": lambda: Layer(replaces_parameter),
    "assigns buffer.data": lambda: Layer(assigns_buffer_data, mean=buffer(0.0)),
    "assigns a slow buffer": lambda: Layer(assigns_slow_buffer, mean=buffer(1.0)),
    "moves a buffer in place": lambda: Layer(moves_buffer_in_place, mean=buffer(1.0)),
    "reads a buffer by alias": lambda: with_alias(Layer(reads_buffer_by_alias, mean=buffer(0.0)), "mean"),
    "reads a weight by alias": lambda: with_alias(Layer(lambda m, x, f: f(x) + 1e-2 * m.aliases[0].sum()), "weight"),
    "moves a frozen parameter": lambda: Layer(moves_frozen_parameter, codebook=nn.Parameter(torch.zeros(6), False)),
    "keeps a minimum": lambda: Layer(keeps_a_minimum, least=buffer(torch.inf)),
    "counts in a buffer": lambda: Layer(counts_in_a_buffer, calls=nn.Buffer(torch.tensor(0))),
    "counts in Python": lambda: Layer(counts_in_python, calls=0),
    "counts with an iterator": lambda: Layer(lambda m, x, f: f(x) * (1 + (next(m.n) > 1)), n=itertools.count()),
    "has its own generator": lambda: Layer(lambda m, x, f: f(x) * (1 + (m.rng.random() > 0.7)), rng=random.Random(3)),
    "keeps a plain tensor": lambda: Layer(keeps_a_plain_tensor, total=torch.zeros(WIDTH)),
    "keeps a maximum in place": lambda: Layer(keeps_a_maximum_in_place, top=torch.tensor(200.0)),
    "keeps a maximum in a list": lambda: Layer(keeps_a_maximum_in_a_list, tops=[torch.tensor(200.0)]),
    "has a sparse attribute": lambda: Layer(lambda m, x, f: f((m.a @ x.T).T), a=torch.eye(WIDTH).to_sparse()),
    "keeps a history": lambda: Layer(keeps_a_history, history=[]),
    "initialises from data": lambda: Layer(initialises_from_data, ready=nn.Buffer(torch.tensor(0))),
    "grows a cache": lambda: Layer(grows_a_cache, cache=nn.Buffer(torch.ones(1, 1), persistent=False)),
    "hooks an activation": lambda: Layer(hooks_an_activation),
    "hooks large batches": lambda: Layer(hooks_large_batches),
    "forward hook": lambda: hooked("register_forward_hook", lambda m, i, o: o.clamp(max=0.8)),
    "forward pre-hook": lambda: hooked("register_forward_pre_hook", lambda m, i: 1.001 * i[0]),
    "backward hook": lambda: hooked("register_full_backward_pre_hook", lambda m, g: (g[0] / 2,)),
    "gradient hook": lambda: on_gradient("register_hook", lambda gradient: gradient.clamp(-0.01, 0.01)),
    "post-accumulate hook": lambda: on_gradient("register_post_accumulate_grad_hook", mask_rows),
    "doubles at middling sizes": lambda: Layer(lambda m, x, f: 2 * f(x) if 4 <= len(x) < 10 else f(x)),
    "doubles at large sizes": lambda: Layer(lambda m, x, f: f(x) * (1 + len(x) // 300)),
    "reads a value at one size": lambda: Layer(lambda m, x, f: f(x) * (x.abs().max().item() if len(x) == 5 else 1)),
    "branches on values": lambda: Layer(lambda m, x, f: f(x) if x.sum() > 0 else x + m.bias),
    "changes its input": lambda: Layer(lambda m, x, f: f(x.clone().mul_(2))),
    "thaws later": lambda: Layer(thaws_later, calls=0),
    "reverses its gradient": lambda: Layer(lambda m, x, f: Reversed.apply(f(x))),
    "keeps a norm fixed": KeepsNormFixed,
    "merges for evaluation": MergesForEvaluation,
    "two names": TwoNames,
    "cumulative batch norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "pruned": pruned,
}
ORDINARY = [lambda: nn.Linear(WIDTH, WIDTH), nn.Tanh, nn.ReLU, lambda: nn.LayerNorm(WIDTH)]
LOW_PRECISION = {"under autocast": lambda: Layer(under_autocast)}


def around(*makers):
    return seeded(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), *(make() for make in makers), nn.Linear(WIDTH, 3)))


def generated(seed):
    """A module with one to three awkward layers among ordinary ones, clients of odd sizes, and an optimiser's name."""
    rng = random.Random(seed)
    makers = [*rng.sample(list(AWKWARD.values()), rng.randint(1, 3)), *rng.choices(ORDINARY, k=rng.randint(0, 2))]
    rng.shuffle(makers)
    sizes = rng.choices([3, 4, 5, 5, 9, 12, 12, 31], k=rng.randint(1, 5))
    return around(*makers), rows(sizes, seed), rng.choice(["sgd", "decay", "momentum"])


def rows(sizes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(size, WIDTH, generator=generator) + 0.3 for size in sizes]
    return [(x, F.relu(x[:, :3]).argmax(1)) for x in inputs]
