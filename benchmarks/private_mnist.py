"""Opacus's MNIST example as one client under DP-SGD, with its noise and steps. Opacus reports 94.63 ± 0.34."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from figures import percent
from mnist_files import read_mnist
from torch import nn

import fedkeel
from fedkeel.examples.study import print_header, print_row

BATCH = 240
RATE = 0.25
NOISE = 1.3
CLIP = 1.5
EPOCHS = 15


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, stride=2, padding=3),
        nn.ReLU(),
        nn.MaxPool2d(2, stride=1),
        nn.Conv2d(16, 32, 4, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(2, stride=1),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )


def standardised(folder, part):
    """By the published mean and deviation of MNIST's pixels."""
    images, labels = read_mnist(folder, part)
    return (images[:, None].astype(np.float32) / 255 - 0.1307) / 0.3081, labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with MNIST's files")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    train = standardised(options.data, "train")
    test = standardised(options.data, "t10k")
    warnings.simplefilter("ignore", fedkeel.RunWarning)
    print_header("Seed", "Steps", "Epsilon", "Test accuracy")
    scores = []
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        privacy = {"privacy_unit": "row", "privacy_noise": NOISE, "privacy_clip": CLIP}
        local = {"local_lr": RATE, "local_batch_size": BATCH}
        result = fedkeel.fit(
            small_cnn(), [train], rounds=EPOCHS, test=test, evaluate_every=EPOCHS, seed=seed, **local, **privacy
        )
        (spent,) = result.summary["privacy"]["clients"].values()
        scores.append(result.final["test_accuracy"])
        print_row([seed, spent["steps"], f"{spent['epsilon']:.3f}", f"{100 * scores[-1]:.2f}"])
    print_row(["all", "", "", percent(scores)])


if __name__ == "__main__":
    main()
