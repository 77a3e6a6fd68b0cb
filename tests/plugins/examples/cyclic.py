"""A sampler: the clients take turns."""

import numpy as np

from fedkeel.sampling.sampler import Sampler


class Cyclic(Sampler):
    name = "cyclic"

    def choose(self, round):
        return (np.arange(self.size) + (round - 1) * self.size) % len(self.history.present)
