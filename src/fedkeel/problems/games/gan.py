"""A small generative adversarial network: the model makes inputs like the clients' out of noise."""

import itertools
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from fedkeel.core import streams
from fedkeel.core.arrays import Ints, Keys
from fedkeel.core.evaluation import Evaluation, Metric
from fedkeel.core.model import Models
from fedkeel.core.options import OptionError
from fedkeel.core.workers import Map
from fedkeel.data.federation import Split
from fedkeel.errors import ModelError, blame
from fedkeel.kernels.network import Network
from fedkeel.kernels.trial_runs import with_shapes
from fedkeel.models.spec import Shapes
from fedkeel.problems.games.players import GameTargets, Players
from fedkeel.problems.games.spec import Game, GameContext, PreparedGame
from fedkeel.tasks.losses import Loss
from fedkeel.tasks.task import Task

MOST_NUMBERS_IN_A_ROW = 1 << 16
_ROWS_COMPARED = 1000

Width = Annotated[int, Field(ge=1, le=4096)]


class _GanPlayers(Players):
    pads = True
    adversary: nn.Module

    def potential(self, x: Tensor, rows: GameTargets) -> tuple[Tensor, Tensor]:
        made = Task().outputs(self.model, rows.extra).reshape(x.shape)
        on_real, on_made = self.adversary(torch.cat([x, made.detach()])).view(2, -1)
        telling = ((functional.softplus(-on_real) + functional.softplus(on_made)) * rows.shares).sum()
        held = {name: parameter.detach() for name, parameter in self.adversary.named_parameters()}
        # Not minus the discriminator's loss, whose gradient vanishes just when the generator is losing.
        fooling = (functional.softplus(-functional_call(self.adversary, held, (made,)))[:, 0] * rows.shares).sum()
        return telling + fooling, fooling


def energy_distance(ours: Tensor, theirs: Tensor) -> float:
    """An unbiased estimate of `2 E|a - b| - E|a - a'| - E|b - b'|`, which is 0 only for equal distributions."""
    ours, theirs = (rows.cpu().double().reshape(len(rows), -1) for rows in (ours, theirs))
    return float(2 * torch.cdist(ours, theirs).mean() - torch.pdist(ours).mean() - torch.pdist(theirs).mean())


@dataclass(frozen=True)
class _EnergyDistance(Metric):
    network: Network
    splits: dict[str, Split]
    noise: Tensor

    def evaluate(self, models: Models, map_: Map) -> Evaluation:
        if (model := models.shared) is None:
            return Evaluation()
        evaluating = self.network.evaluating(model, [len(self.noise)], 0)
        with blame(ModelError, "The generator failed"), torch.no_grad(), evaluating as generator:
            made = generator(self.noise.clone())
        scores = {}
        for name, split in self.splits.items():
            if name != "train" and len(split.rows) > 1:
                rows = streams.generator(0, "compared").permutation(split.rows)[:_ROWS_COMPARED]
                scores[f"{name}_energy_distance"] = energy_distance(made, split.examples.take(rows)[0])
        return Evaluation(scores)


@dataclass(frozen=True, kw_only=True)
class Gan(Game):
    """The model turns `latent` normal numbers into an input, against a discriminator with `hidden` layers.

    Args:
        latent: How many normal numbers the generator, which is `[model]`, takes.
        hidden: The widths of the discriminator's hidden layers.
    """

    name = "gan"
    latent: Width = 16
    hidden: Annotated[list[Width], Field(max_length=20)] = field(default_factory=lambda: [64])

    @property
    def supervises(self) -> bool:
        return False

    def shapes(self, usual: Shapes) -> Shapes:
        if usual.input_size > MOST_NUMBERS_IN_A_ROW:
            raise OptionError("game.name", f'= "gan" makes rows of up to {MOST_NUMBERS_IN_A_ROW:,} numbers.')
        return Shapes((self.latent,), usual.inputs or (1,))

    def prepare(self, context: GameContext) -> PreparedGame:
        assert context.model is not None
        federation = context.placed_rows()
        generator = context.placed(context.model, "model")
        width = self.latent
        real = federation.train.examples.take(federation.train.rows[:1])[0]
        if not real.is_floating_point() or real.dim() < 2:
            raise OptionError("game.name", '= "gan" needs inputs that are rows of floats.')

        def noise(rows: Ints, keys: Keys) -> Tensor:
            drawn = [streams.generator(key, "noise").standard_normal((rows.shape[1], width)) for key in keys.tolist()]
            return torch.from_numpy(np.stack(drawn)).to(real.dtype)

        fixed = noise(np.zeros((1, _ROWS_COMPARED), np.int64), streams.derive(0))[0].to(real.device)
        with blame(ModelError, f"The model cannot take {width} numbers of noise"):
            if (made := with_shapes(generator, fixed[:2])[0].numel()) != real.numel():
                raise ModelError(f"The model makes {made} numbers from its noise, but an input has {real.numel()}.")
        widths = [real.numel(), *self.hidden]
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.LeakyReLU(0.2))]
        discriminator = context.placed(nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], 1)), "discriminator")
        alone = Network(generator, Loss(lambda outputs, _: outputs.sum()))
        with blame(ModelError, "A trial step of the generator failed"):
            alone.observe(fixed[:4], fixed[:4])
        splits = {name: split.only(context.training.scored) for name, split in federation.splits.items()}
        metric = _EnergyDistance(alone, splits, fixed)
        return PreparedGame(_GanPlayers(generator, discriminator), federation, noise, metrics=[metric])
