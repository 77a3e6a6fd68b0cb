"""Named tensors: all that a server or a client carries from round to round."""

from collections.abc import Iterator, Mapping

from torch import Tensor


class State(Mapping[str, Tensor]):
    """A read-only set of tensors, reached by attribute or by key.

    Holding nothing but tensors is what lets any algorithm be checkpointed and sent without pickle.

    >>> import torch
    >>> State(x=torch.zeros(2)).replace(x=torch.ones(2)).x
    tensor([1., 1.])
    """

    __slots__ = ("_tensors",)

    def __init__(self, /, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"state holds only tensors, but {name} is a {type(tensor).__name__}")
        self._tensors = tensors

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_") or name not in self._tensors:
            known = "" if name.startswith("_") else f". It has {', '.join(self._tensors) or 'none'}"
            raise AttributeError(f"this state has no tensor called {name}{known}")
        return self._tensors[name]

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"State({', '.join(f'{name}={list(value.shape)}' for name, value in self.items())})"

    def replace(self, /, **tensors: Tensor) -> "State":
        """A copy with these tensors changed or added."""
        return State(**self._tensors | tensors)


def nest(**groups: Mapping[str, Tensor]) -> State:
    """Several groups of tensors as one, under names of the form `group/name`."""
    return State(**{f"{group}/{name}": t for group, tensors in groups.items() for name, t in tensors.items()})


def unnest(tensors: Mapping[str, Tensor], group: str) -> State:
    """One group back out of `nest`."""
    prefix = f"{group}/"
    return State(**{name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)})


def size_in_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
