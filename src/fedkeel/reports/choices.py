"""Checking the names given to `--export` and `--log-to`, and that their extras are there, before any work is done."""

from collections.abc import Collection, Iterable
from importlib.util import find_spec

from fedkeel.core.options import nearest
from fedkeel.core.phrases import install_command
from fedkeel.errors import Error

_NEEDS = {
    "svg": ("matplotlib", "figures"),
    "png": ("matplotlib", "figures"),
    "pdf": ("matplotlib", "figures"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "mlflow": ("mlflow", "mlflow"),
}


def chosen(given: str | Iterable[str], choices: Collection[str], doing: str) -> list[str]:
    """From a list, or names with commas between them. `doing` is what is done with them, as in "export"."""
    names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    found = list(dict.fromkeys(name.strip().lower() for text in names for name in str(text).split(",")))
    for name in found:
        if name not in choices:
            raise Error(f"Cannot {doing} {name!r}.{nearest(name, choices)} The choices are: {', '.join(choices)}.")
        if name in _NEEDS and find_spec(_NEEDS[name][0]) is None:
            raise Error(f"To {doing} {name}, install an extra: {install_command(_NEEDS[name][1])}")
    return found
