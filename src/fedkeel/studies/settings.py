"""Changes to an experiment, and how they are written for someone who will paste them."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]
"""Dotted keys of an experiment with their new values. None removes a key."""

_NO_BARE_WORDS = "true", "false", "inf", "infinity", "nan"


def dotted_settings(table: Mapping[str, Any], prefix: str = "") -> Settings:
    """Nested or dotted keys as dotted ones. TOML has no null, so an empty table removes what it names."""
    settings: Settings = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            settings |= dotted_settings(value, f"{prefix}{key}.") if value else {f"{prefix}{key}": None}
        else:
            settings[f"{prefix}{key}"] = value
    return settings


def overlap(one: str, other: str) -> bool:
    """Whether two dotted keys are the same, or one lies within the other."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def in_words(value: Any) -> str:
    """For a heading, without quotation marks or the key `name`."""
    if isinstance(value, Mapping):
        parts = [in_words(item) if key == "name" else f"{key}={in_words(item)}" for key, item in value.items()]
        return " ".join(parts) or "none"
    if isinstance(value, list):
        return ", ".join(map(in_words, value)) or "none"
    return value if isinstance(value, str) else json.dumps(value)


def _toml(value: Any) -> str:
    """On one line, which `tomli_w` does not offer."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key} = {_toml(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False))


def written(settings: Mapping[str, Any]) -> str:
    """As they would stand in an experiment file. Keys that only go with a change of name are left unsaid."""
    given = [f"{key} = {_toml(value)}" for key, value in settings.items() if value is not None]
    gone = [] if any(key.endswith(".name") for key in settings) else [k for k, v in settings.items() if v is None]
    return ", ".join([*given, *(f"no {key}" for key in gone)])


def _word(key: str, value: Any) -> str:
    """Quoted for a shell, because a value may hold clients' names."""
    is_bare = isinstance(value, str) and value.isidentifier() and value.lower() not in _NO_BARE_WORDS
    return shlex.quote(f"{key}={'' if value is None else value if is_bare else _toml(value)}")


def as_words(settings: Mapping[str, Any]) -> str:
    """Each as `--set` takes it."""
    return " ".join(_word(key, value) for key, value in settings.items())


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--set {_word(key, value)}" for key, value in settings.items()]
