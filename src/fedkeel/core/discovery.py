"""Finding the classes that an experiment can name, so that adding one needs only its own file."""

import importlib
import importlib.util
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any


class _Subclasses(Mapping[str, Any]):
    """Looking up one name imports only the files that spell it. Listing them, or a name not found so, imports all."""

    def __init__(self, package: str, base: Any) -> None:
        self._package = package
        self._base = base
        self._found: dict[str, Any] = {}

    @cached_property
    def _sources(self) -> dict[str, str]:
        """Each module's text, which is empty if it was installed without."""
        sources = {}
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__, f"{self._package}."):
            name = f"{module.name}.settings" if module.ispkg else module.name
            if (spec := importlib.util.find_spec(name)) is not None:
                sources[name] = getattr(spec.loader, "get_source", lambda _: "")(name) or ""
        return sources

    def _in(self, modules: Iterable[str]) -> dict[str, Any]:
        return {
            key: value
            for module in modules
            for value in vars(importlib.import_module(module)).values()
            if isinstance(value, type) and issubclass(value, self._base) and (key := vars(value).get("name"))
        }

    @cached_property
    def _all(self) -> dict[str, Any]:
        return dict(sorted(self._in(self._sources).items()))

    def __getitem__(self, name: str) -> Any:
        if name not in self._found:
            likely = self._in(module for module, text in self._sources.items() if f'name = "{name}"' in text)
            self._found[name] = likely[name] if name in likely else self._all[name]
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __bool__(self) -> bool:
        return bool(self._sources)


@cache
def discover(package: str, base: Any) -> Mapping[str, Any]:
    """Every subclass of `base` in a package that has a `name`. Of a subpackage, only `settings.py` is imported."""
    return _Subclasses(package, base)
