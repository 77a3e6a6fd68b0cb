"""FedAvg on IID MNIST with the 784-200-200-10 network, written out in NumPy as a check on fedkeel."""

from itertools import pairwise

import numpy as np
from mnist_files import read_mnist

WIDTHS = 784, 200, 200, 10
CLIENTS, COHORT, BATCH = 100, 10, 10


def activations(layers, x):
    found = [x]
    for weight, bias in layers[:-1]:
        found.append(np.maximum(found[-1] @ weight + bias, 0))
    return found, found[-1] @ layers[-1][0] + layers[-1][1]


def step(layers, x, y, rate):
    inputs, logits = activations(layers, x)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    move = (odds / odds.sum(1, keepdims=True) - (y[:, None] == np.arange(WIDTHS[-1]))) * (rate / len(y))
    for (weight, bias), seen in reversed(list(zip(layers, inputs, strict=True))):
        below = move @ weight.T * (seen > 0)
        weight -= seen.T @ move
        bias -= move.sum(0)
        move = below


def accuracies(folder, rate):
    """The test accuracy after each round, without end. Initial weights are drawn as PyTorch draws them."""
    rng = np.random.default_rng(0)
    (x, y), (test_x, test_y) = (
        (images.reshape(len(images), -1) / np.float32(255), labels)
        for images, labels in (read_mnist(folder, part) for part in ("train", "t10k"))
    )
    shares = np.array_split(rng.permutation(len(y)), CLIENTS)
    model = [
        [np.float32(rng.uniform(-1, 1, shape) / inputs**0.5) for shape in ((inputs, outputs), outputs)]
        for inputs, outputs in pairwise(WIDTHS)
    ]
    while True:
        trained = [[[part.copy() for part in layer] for layer in model] for _ in range(COHORT)]
        for layers, client in zip(trained, rng.choice(CLIENTS, COHORT, replace=False), strict=True):
            order = rng.permutation(shares[client])
            for start in range(0, len(order), BATCH):
                step(layers, x[order[start : start + BATCH]], y[order[start : start + BATCH]], rate)
        model = [[np.mean(parts, 0) for parts in zip(*layer, strict=True)] for layer in zip(*trained, strict=True)]
        yield (activations(model, test_x)[1].argmax(1) == test_y).mean()
