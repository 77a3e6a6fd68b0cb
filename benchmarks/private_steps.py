"""The CPU time of one step of DP-SGD on one thread, here and with Opacus's ghost clipping, which must be importable.

Both draw a Poisson batch, clip, add noise and step. Opacus is given its batches as tensors, which spares it its loader.
The two take turns, and each figure is the median over the turns.
"""

import argparse
import statistics
import time
import warnings

import torch
from opacus import PrivacyEngine
from private_mnist import BATCH, CLIP, NOISE, small_cnn
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedkeel
from fedkeel.examples.study import print_header, print_row

ROWS = 6000
STEPS_IN_A_TURN = 25
RATE = 0.05


def mlp():
    layers = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def stepper(model, x, y, private):
    """A function that takes one step, in Opacus or else in plain PyTorch without privacy."""
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    loss = nn.CrossEntropyLoss()
    if private:
        model, optimizer, loss, _ = PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            criterion=loss,
            data_loader=DataLoader(TensorDataset(x, y), BATCH),
            noise_multiplier=NOISE,
            max_grad_norm=CLIP,
            grad_sample_mode="ghost",
        )

    def step():
        rows = (torch.rand(ROWS) < BATCH / ROWS).nonzero()[:, 0]
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimizer.step()

    return step


def milliseconds(make, turns):
    """For a step without privacy, one of Opacus and one of fedkeel with secret noise."""
    x = torch.randn(ROWS, 1, 28, 28)
    y = torch.randint(10, (ROWS,))
    steps = [stepper(make(), x, y, private) for private in (False, True)]
    times = [[], [], []]
    began = time.process_time()

    @torch.enable_grad()
    def take_turns(line, model):
        nonlocal began
        times[2].append(time.process_time() - began)
        for own, step in zip(times, steps, strict=False):
            began = time.process_time()
            for _ in range(STEPS_IN_A_TURN):
                step()
            own.append(time.process_time() - began)
        began = time.process_time()

    privacy = {"privacy_unit": "row", "privacy_noise": NOISE, "privacy_clip": CLIP, "privacy_secret": True}
    local = {"local_lr": RATE, "local_batch_size": BATCH, "local_steps": STEPS_IN_A_TURN}
    fedkeel.fit(make(), [(x, y)], rounds=turns + 1, callbacks=[take_turns], engine_workers=1, **local, **privacy)
    # The first turn has the set-up in it.
    return [1000 * statistics.median(own[1:]) / STEPS_IN_A_TURN for own in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    print_header("Model", "No privacy (ms)", "Opacus, ghost clipping (ms)", "fedkeel (ms)", "fedkeel over Opacus")
    for name, make in {"MLP 784-200-200-10": mlp, "MNIST CNN": small_cnn}.items():
        plain, theirs, ours = milliseconds(make, options.turns)
        print_row([name, f"{plain:.1f}", f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"])


if __name__ == "__main__":
    main()
