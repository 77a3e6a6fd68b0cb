"""Plug-ins as a reader of each paper would write them."""

import numpy as np
import torch
import torch.nn.functional as F


class FoolsGold:
    """Fung, Yoon and Beschastnikh, 2020."""

    def __init__(self, kappa=1.0):
        self.kappa, self.sums = kappa, {}

    def __call__(self, updates, ids):
        for client, update in zip(ids, updates, strict=True):
            self.sums[client] = self.sums.get(client, 0) + update
        unit = F.normalize(torch.stack([self.sums[client] for client in ids]))
        cosines = (unit @ unit.T).fill_diagonal_(0)
        most = cosines.amax(1).clamp(min=1e-9)
        trust = (1 - (cosines * (most[:, None] / most).clamp(max=1)).amax(1)).clamp(0, 1)
        trust = (self.kappa * (torch.logit(trust / trust.max(), 1e-2) + 0.5)).clamp(0, 1)
        return trust @ updates / trust.sum(), trust > 0


def fltrust(updates, model, root, lr=0.05):
    """Cao et al., 2021."""
    gradients = torch.autograd.grad(F.cross_entropy(model(root[0]), root[1]), list(model.parameters()))
    own = -lr * torch.nn.utils.parameters_to_vector(gradients)
    trust = F.cosine_similarity(updates, own[None]).relu()
    return trust @ F.normalize(updates) * own.norm() / trust.sum().clamp(min=1e-9), trust > 0


def norm_bound(updates, bound=1.0, noise=0.0):
    """Sun et al., 2019."""
    return updates.renorm(2, 0, bound).mean(0) + noise * torch.randn(updates.shape[1])


def min_max(updates, honest):
    """Shejwalkar and Houmansadr, 2021."""
    mean, away = honest.mean(0), -honest.std(0, correction=0)
    widest, low, high = torch.cdist(honest, honest).max(), 0.0, 100.0
    for _ in range(30):
        gamma = (low + high) / 2
        low, high = (gamma, high) if (honest - (mean + gamma * away)).norm(dim=1).max() <= widest else (low, gamma)
    return mean + low * away


def power_of_choice(count, rows, last_loss, rng, d=5):
    """Cho, Wang and Joshi, 2022, in the variant that goes by the last reported loss."""
    candidates = rng.choice(len(rows), d, replace=False, p=rows / rows.sum())
    return candidates[np.argsort(-np.nan_to_num(last_loss[candidates], nan=np.inf))[:count]]


class Drifting:
    """An attack on both rows and updates, with state and with draws from the process's generators."""

    def __init__(self):
        self.drift = 0

    def poison(self, x, y):
        return x + 0.1 * torch.randn_like(x), y.flip(0)

    def __call__(self, updates):
        self.drift = self.drift + 0.01 * np.random.standard_normal(updates.shape[1])
        return updates + torch.from_numpy(self.drift)


def by_label(labels, clients):
    return np.array_split(np.argsort(labels, kind="stable"), clients)


def top_k(outputs, targets, k=2):
    return (outputs.topk(k).indices == targets[:, None]).any(1).float().mean()


def noisy(test, scale=0.5):
    x, y = test
    return x + scale * torch.randn_like(x), y


class Patience:
    def __init__(self, rounds):
        self.left = rounds

    def __call__(self, line, model):
        self.left -= 1
        return self.left == 0


def everything(file, rounds):
    """An experiment with one of each kind, from this file or a copy of it."""
    return {
        "rounds": rounds,
        "data": {"name": "digits"},
        "model": {"name": "linear"},
        "local": {"steps": 2},
        "partition": {"name": f"{file}:by_label", "clients": 6},
        "clients": {"per_round": 4, "sampling": f"{file}:power_of_choice"},
        "aggregator": {"name": f"{file}:FoolsGold", "args": {"kappa": 0.5}},
        "attack": {"name": f"{file}:Drifting", "clients": 3},
        "metrics": {"top3": {"name": f"{file}:top_k", "args": {"k": 3}}},
        "extra_tests": {"noisy": f"{file}:noisy"},
        "callbacks": [{"name": f"{file}:Patience", "args": {"rounds": 5}}],
    }
