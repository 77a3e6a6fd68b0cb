"""How well two models' kernels agree, for LIGHTYEAR."""

import math

from torch import Tensor


class Alignment:
    """The inner product of centred kernels of unit norm, from their features: linear CKA."""

    def __init__(self, features: Tensor) -> None:
        # The kernel itself takes one product of n^2 p, and the way through the features two of n p^2.
        self._through_rows = len(features) <= 2 * features.shape[1]
        self._centred = self._centre(features)
        self._square = self._square_of(self._centred)
        self._norm = float(self._square.norm())

    @staticmethod
    def _centre(features: Tensor) -> Tensor:
        # Against the first row, constant features come out exactly zero. Scaled, no fourth power overflows.
        shifted = features - features[0]
        centred = shifted.sub_(shifted.mean(0))
        return centred.div_(centred.norm())

    def _square_of(self, centred: Tensor) -> Tensor:
        return (centred @ centred.T if self._through_rows else centred.T @ centred).flatten()

    def of(self, features: Tensor) -> float:
        """0 if either side's features are constant or not finite."""
        centred = self._centre(features)
        square = self._square_of(centred)
        inner = square.dot(self._square) if self._through_rows else (self._centred.T @ centred).square().sum()
        alignment = float(inner / square.dot(square).sqrt_()) / self._norm
        return min(1.0, alignment) if math.isfinite(alignment) else 0.0
