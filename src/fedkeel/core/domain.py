"""Where the d numbers may lie, and how fast each of them moves."""

from torch import Tensor


class Domain:
    """All of space. A problem with constraints has a subclass.

    Attributes:
        rates: `[d]` factors on the operator, which give each player its own learning rate. They are the same
            throughout a constrained block, so that they change no solution.
    """

    constrained: bool = False
    rates: Tensor | None = None

    def project(self, points: Tensor) -> Tensor:
        """The nearest feasible point to each of `[..., d]`. It does not change them, but may return them."""
        return points

    def prox(self, points: Tensor, l1: Tensor) -> Tensor:
        """The feasible y that minimises `|y - point|^2 / 2 + sum(l1 |y|)`. `l1` broadcasts against `points`."""
        return self.project(shrunk(points, l1))

    def lowest(self, slope: Tensor, near: Tensor) -> Tensor:
        """A feasible y that minimises `<slope, y>`. Towards a side without a bound, it goes 1 beyond `near`."""
        return near - slope.sign()


def shrunk(points: Tensor, by: Tensor) -> Tensor:
    return points.sign() * (points.abs() - by).clamp_(min=0)


EVERYWHERE = Domain()
