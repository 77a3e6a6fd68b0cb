"""Seeded damage to a message: to its bytes, or to one value of its JSON. `rng` is a `random.Random`."""

import copy
import os

EFFORT = int(os.environ.get("FEDKEEL_FUZZ", 1))
"""A factor on the number of cases."""

NUMBERS = [0, 1, -1, 2, 7, 255, 10**5, 2**31 - 1, 10**12, 2**63, 0.5, 1e-320, 1e39, -1e39, 1e100, 1e308]
_TEXTS = ["", " ", "1", "nan", "(missing)", "\x1b[2J", "../up", "{}", "é" * 9999, "F8_E4M3", "BF16", "BOOL", "U64"]
_OTHERS = [None, True, False, [], {}, [[]], [0], [2**31] * 9, float("nan"), 10**400]


def garbled_bytes(rng, message):
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Headers come first, and are where the parsing is.
        at = rng.randrange(1 + min(len(message), rng.choice([16, 400, len(message)])))
        new = rng.choice([b"", rng.randbytes(1), b"\xff" * 8, b"9" * 12, b"-", b"[" * 2000, message[at : at + 40]])
        message = message[:at] + new + message[at + rng.choice([0, 1, len(new), len(new), len(message)]) :]
    return message


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *_places(value[key])]]


def garbled_json(rng, value):
    """Mostly with a value of the right type, which gets past a schema to the code behind it."""
    if not (places := _places(value := copy.deepcopy(value))):
        return rng.choice(_OTHERS)
    (parent, key), luck = rng.choice(places), rng.random()
    if luck < 0.1:
        del parent[key]
    elif luck < 0.25 and isinstance(parent, dict):
        parent[rng.choice([*_TEXTS, key.upper()])] = rng.choice([parent.get, parent.pop])(key)
    elif luck < 0.25:
        parent.append(parent[key])
    else:
        alike = {int: NUMBERS, float: NUMBERS, str: _TEXTS}.get(type(parent[key]), _OTHERS)
        parent[key] = rng.choice(alike if luck < 0.9 else _OTHERS + NUMBERS + _TEXTS)
    return value
