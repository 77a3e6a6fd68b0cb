"""Models and rows whose batches are not two plain tensors, and what plain PyTorch makes of them."""

import copy
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.data import DataLoader, default_collate

WORDS = 7


def sentences(count, seed):
    """Of 2 to 6 tokens from 1. Each token's successor is mostly the next, and the label is whether it starts high."""
    generator = torch.Generator().manual_seed(seed)
    starts, lengths = (torch.randint(*bounds, (count,), generator=generator) for bounds in ((0, WORDS - 1), (2, 7)))
    texts = [(start + torch.arange(length)) % (WORDS - 1) + 1 for start, length in zip(starts, lengths, strict=True)]
    return [(text, int(text[0] > 3)) for text in texts]


def labels_of(rows):
    return torch.tensor([label for _, label in rows])


def padded(texts, value=0):
    return pad_sequence([*texts], batch_first=True, padding_value=value)


class Case(nn.Module):
    """A model with its rows, their collate function and its loss."""

    collate = loss = None

    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.out = nn.Embedding(WORDS, 3), nn.GRU(3, 3), nn.Linear(3, 3)

    rows = staticmethod(sentences)


class TwoTowers(Case):
    @staticmethod
    def rows(count, seed):
        return [({"word": t[0], "chart": (t[:2] / 3, t[:1] / 5)}, label) for t, label in sentences(count, seed)]

    def forward(self, x):
        return self.out(self.embed(x["word"]) * torch.cat([*x["chart"]], 1)).squeeze()


class TwoTasks(Case):
    @staticmethod
    def rows(count, seed):
        return [(t[0], {"kind": label, "size": len(t) / 3}) for t, label in sentences(count, seed)]

    @staticmethod
    def loss(outputs, y):
        return F.cross_entropy(outputs[0], y["kind"]) + (outputs[1] - y["size"]).square().mean().sqrt()

    def forward(self, x):
        outputs = self.out(self.embed(x))
        return outputs[:, :2], outputs[:, 2]


class Packed(Case):
    @staticmethod
    def collate(rows):
        return pack_sequence([F.one_hot(t % 3, 3).double() for t, _ in rows], enforce_sorted=False), labels_of(rows)

    def forward(self, x):
        return self.out(self.gru(x)[1][0])


class WithLengths(Case):
    """Its inputs have their positions first."""

    @staticmethod
    def collate(rows):
        return (pad_sequence([text for text, _ in rows]), [len(text) for text, _ in rows]), labels_of(rows)

    def forward(self, x):
        return self.out(self.gru(pack_padded_sequence(self.embed(x[0]), x[1], enforce_sorted=False))[1][0])


class Bags(Case):
    @staticmethod
    def collate(rows):
        offsets = torch.tensor([0, *(len(text) for text, _ in rows[:-1])]).cumsum(0)
        return (torch.cat([text for text, _ in rows]), offsets), labels_of(rows)

    def forward(self, x):
        return self.out(F.embedding_bag(x[0], self.embed.weight, x[1]))


class Tagger(Case):
    """Some of its batches have as many positions as it has classes."""

    loss = staticmethod(lambda outputs, y: F.cross_entropy(outputs.flatten(0, 1), y.flatten()))

    @staticmethod
    def collate(rows):
        return padded(text for text, _ in rows), padded((text % 3 for text, _ in rows), -100)

    def forward(self, x):
        return self.out(self.embed(x))


class TimeFirstTagger(Tagger):
    @staticmethod
    def collate(rows):
        return tuple(side.T for side in Tagger.collate(rows))


class OwnLoss(Case):
    @staticmethod
    def rows(count, seed):
        return [{"word": text[0], "labels": label} for text, label in sentences(count, seed)]

    def forward(self, word, labels):
        logits = self.out(self.embed(word))
        return {"loss": F.cross_entropy(logits, labels) + logits.square().mean(), "logits": logits}


class ScalarLoss(Case):
    @staticmethod
    def collate(rows):
        return {"tokens": padded(text for text, _ in rows), "notes": ["a text"] * len(rows)}

    def forward(self, tokens, notes):
        return (self.out(self.embed(tokens)).square().sum(2) * (tokens > 0)).sum() / len(notes)


class NextWord(Case):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(3, WORDS)

    @staticmethod
    def collate(rows):
        return {"tokens": padded(text for text, _ in rows), "labels": padded((text for text, _ in rows), -100)}

    def forward(self, tokens, labels):
        logits = self.out(self.embed(tokens))
        return SimpleNamespace(loss=F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]), logits=logits)


CASES = [TwoTowers, TwoTasks, Packed, WithLengths, Bags, Tagger, TimeFirstTagger, OwnLoss, ScalarLoss, NextWord]


def build(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return globals()[name]().double()


def loaders(name, sizes=(30, 21, 26)):
    case = globals()[name]
    return {f"site{i}": DataLoader(case.rows(n, i), collate_fn=case.collate) for i, n in enumerate(sizes)}


def several_losses(outputs, y):
    return TwoTasks.loss(outputs, y)


def token_loss(outputs, y):
    return Tagger.loss(outputs, y)


def plain_loss(model, rows):
    batch = (model.collate or default_collate)(rows)
    if not isinstance(batch, dict):
        return (model.loss or F.cross_entropy)(model(batch[0]), batch[1])
    outputs = model(**batch)
    return outputs["loss"] if isinstance(outputs, dict) else getattr(outputs, "loss", outputs)


def plain_round(model, clients, lr, steps, loss=plain_loss):
    """FedAvg, with all of a client's rows in each step."""
    total = 0
    for rows in clients:
        own = copy.deepcopy(model).train()
        trained = [parameter for parameter in own.parameters() if parameter.requires_grad]
        optimiser = torch.optim.SGD(trained, lr)
        for _ in range(steps):
            optimiser.zero_grad()
            loss(own, rows).backward()
            optimiser.step()
        total += len(rows) * nn.utils.parameters_to_vector(trained).detach()
    return total / sum(map(len, clients))
