"""Finding the classes that an experiment can name, so that adding one needs only its own file."""

import importlib
import importlib.util
import pkgutil
from functools import cache
from typing import Any


@cache
def discover(package: str, base: Any) -> dict[str, Any]:
    """Every subclass of `base` in a package that has a `name`. Of a subpackage, only `settings.py` is imported."""
    found = {}
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        name = f"{module.name}.settings" if module.ispkg else module.name
        if importlib.util.find_spec(name) is None:
            continue
        for value in vars(importlib.import_module(name)).values():
            if isinstance(value, type) and issubclass(value, base) and (key := vars(value).get("name")):
                found[key] = value
    return dict(sorted(found.items()))
