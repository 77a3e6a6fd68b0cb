"""Seeded ways to spoil a file, and to make up odd content. Each takes a `random.Random`."""

import io
import json
import re
import zipfile

NUMBERS = [0, -1, 1, 2, 255, 256, 65_535, 10**6, 2**31 - 1, 2**32, 10**12, 2**63, 10**40]
WORDS = [
    *["", " ", "\0", "\ufeff", "\u200b", "\n", "\r", '"', '""', "'", "\\", ",", ";", "\t", "|", "{}", "%s", "=A1"],
    *["NA", "nan", "inf", "-inf", "1e999", "1e38", "-1e38", "1e-320", "-0", "007", "1,234", "1.234", "1.234,5", "2,5"],
    *["250.1", "250.10", "\u0663", "\u00b2", "\u2212", "\uff11", "5%", "72 kg", "9" * 400, "9" * 5000, "x" * 3000],
    *["yes", "no", "T", "F", "true", "Total", "sick", "age", "ß", "İ", "\U0001f600", ".", "..", "-", "a/b"],
    *["2020-02-30", "0000-00-00", "9999-12-31 23:59:59", "01/02/2020", "13/13/13", "31 Feb 2020", "1 mayday 20"],
    *["2020-01-01 25:61", "2020-01-01T00:00+99:99", "0001-01-01 0:00 +23", "2020-01-01 1:00 pm z", "31.12.20"],
]
_BINARY_NUMBERS = [
    n.to_bytes(4, order) for n in (0, 1, 30_000, 2**24, 2**31 - 1, 2**32 - 1) for order in ("big", "little")
]


def mutated(rng, content):
    """One to three flips, cuts, splices, repeats or other sizes."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not content:
            break
        # Headers and footers say how to read the rest.
        near = min(len(content) - 1, int(rng.expovariate(1 / 40)))
        at = rng.choice([near, len(content) - 1 - near, rng.randrange(len(content)), rng.randrange(len(content))])
        other, size = rng.randrange(len(content)), rng.choice([1, 2, 8, 64])
        match rng.choice(
            ["flip", "flip", "byte", "cut", "drop", "splice", "repeat", "size", "figures", "word", "nest"]
        ):
            case "flip":
                content[at] ^= 1 << rng.randrange(8)
            case "byte":
                content[at] = rng.choice([0, 127, 128, 255, rng.randrange(256)])
            case "cut":
                del content[at:]
            case "drop":
                del content[at : at + size]
            case "splice":
                content[at : at + rng.choice([0, size])] = content[other : other + size]
            case "repeat":
                content[at:at] = content[at : at + size] * (rng.choice([100, 5000]) // size + 1)
            case "size":
                content[at : at + 4] = rng.choice(_BINARY_NUMBERS)
            case "figures" if found := list(re.finditer(rb"\d+", bytes(content))):
                content[slice(*rng.choice(found).span())] = str(rng.choice(NUMBERS)).encode()
            case "word":
                content[at : at + rng.choice([0, 1])] = rng.choice(WORDS).encode()
            case "nest":
                content[at:at] = rng.choice([b"[", b"(", b'{"a":', b"<a>"]) * rng.choice([70, 100_000])
    return bytes(content)


def members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return packed.getvalue()


def mutated_zip(rng, content, favourite=""):
    """Mostly a member, under a right checksum, since otherwise little would get past that."""
    if rng.random() < 0.25:
        return mutated(rng, content)
    files = members(content)
    name = rng.choice([*files, *[name for name in files if favourite in name] * len(files)])
    return zipped(files | {name: mutated(rng, files[name])})


def odd_value(rng, depth=2):
    kinds = [rng.choice(NUMBERS), rng.choice(WORDS), None, True, False, 0.5, 1e300, float("nan"), "\ud800", [], {}]
    if depth and rng.random() < 0.3:
        items = [odd_value(rng, depth - 1) for _ in range(rng.randrange(4))]
        return rng.choice([items, dict(zip("xyz", items, strict=False)), json.loads("[" * 64 + "1" + "]" * 64)])
    return rng.choice(kinds)


def reshaped(rng, value, top=True):
    """The same JSON with one part, at any depth, replaced, removed, renamed or added."""
    if not isinstance(value, dict | list) or not value or rng.random() < (0.02 if top else 0.2):
        return not value if isinstance(value, bool) and rng.random() < 0.7 else odd_value(rng)
    value, change = value.copy(), rng.random()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if change < 0.08:
        del value[key]
    elif change < 0.16 and isinstance(value, list):
        value.append(value[key])
    elif change < 0.16:
        value[rng.choice([*WORDS, "\ud800"])] = value.pop(key)
    else:
        value[key] = reshaped(rng, value[key], top=False)
    return value


def mutated_json(rng, content):
    return mutated(rng, content) if rng.random() < 0.25 else json.dumps(reshaped(rng, json.loads(content))).encode()
