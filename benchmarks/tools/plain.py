"""What the PyTorch peers share, at its fastest: tensors preloaded, channels last, no DataLoader."""

import nets
import torch
import torch.nn.functional as F
import workload as w


def build():
    return getattr(nets, w.MODEL)().to(memory_format=torch.channels_last)


def shuffled(client):
    x, y = map(torch.from_numpy, w.clients()[client])
    order = torch.randperm(len(y))
    return x.index_select(0, order), y[order]


def train(net, client):
    """One epoch in place, with no optimiser object. Returns the client's number of rows."""
    parameters, (xs, ys) = list(net.parameters()), shuffled(client)
    for x, y in zip(xs.split(w.BATCH), ys.split(w.BATCH), strict=True):
        gradients = torch.autograd.grad(F.cross_entropy(net(x), y), parameters)
        with torch.no_grad():
            torch._foreach_add_(parameters, gradients, alpha=-w.LR)
    return len(ys)


@torch.no_grad()
def accuracy(net):
    x, y = map(torch.from_numpy, w.test_rows())
    return (torch.cat([net.eval()(part).argmax(1) for part in x.split(200)]) == y).float().mean()
