"""All that a case returns, says and writes, as one flat mapping without times and paths."""

import hashlib
import json
import logging
import re
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import pyarrow.parquet
import safetensors.torch
import torch

import fedkeel

TIMED = re.compile(r"(^|_)seconds($|_)")
DURATION = re.compile(r"\b\d[\d.,]*(e-\d+)? (ms|s|min|seconds?)\b")
MEMORY = re.compile(r"(?<=would need about )[\d.,]+ \w+|[\d.,]+ \w+(?= already in use)")


def fixed_entropy(number):
    """Whatever asks the system for entropy gets this number, so that secret noise repeats."""
    return mock.patch.multiple("secrets", randbits=lambda bits: number, token_hex=lambda size: "ab" * size)


def message(data):
    """One between a coordinator and a site: the length of a JSON header, that header, and safetensors."""
    end = 4 + int.from_bytes(data[:4])
    header = json.loads(data[4:end])
    return header | {"body": json.loads(header["body"]), "tensors": tensors(data[end:])}


def tensors(data):
    """Checkpoints keep JSON and messages in tensors of bytes. Their checksums cover times, and are left out."""
    found = dict(sorted(safetensors.torch.load(data).items()))
    for name, tensor in found.items():
        if name == "sha256":
            found[name] = "<checksum>"
        elif tensor.dtype == torch.uint8:
            for decode in (json.loads, message):
                try:
                    found[name] = decode(tensor.numpy().tobytes())
                    break
                except (ValueError, KeyError, TypeError):
                    pass
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return found | {"__metadata__": header.get("__metadata__")}


def page(html):
    """The report's words. Its charts are drawn from files that are recorded anyway."""
    text = re.sub(r"<script.*?</script>|<style.*?</style>", "", html, flags=re.DOTALL)
    return [line for line in map(str.strip, re.split(r"<[^>]*>", text)) if line]


def contents(path):
    match path.suffix:
        case ".json":
            return json.loads(path.read_text())
        case ".jsonl":
            return [json.loads(line) for line in path.read_text().splitlines()]
        case ".toml" | ".csv" | ".md" | ".txt":
            return path.read_text().splitlines()
        case ".html":
            return page(path.read_text())
        case ".safetensors":
            return tensors(path.read_bytes())
        case ".parquet":
            table = pyarrow.parquet.read_table(path)
            return {"columns": [f"{field.name}: {field.type}" for field in table.schema], "rows": table.to_pylist()}
    return f"{path.stat().st_size} bytes, SHA-256 {hashlib.sha256(path.read_bytes()).hexdigest()}"


def outcome(result):
    """What a `fedkeel.Result` gives, whether or not it has a folder."""
    models = result.models or {"": result.model}
    return {
        "history": result.history,
        "summary": result.summary,
        "models": {id: model.state_dict() if hasattr(model, "state_dict") else model for id, model in models.items()},
        "adversary": dict(sorted(result.adversary.items())),
        "records": result.records.to_pylist(),
    }


def flattened(value, key, clean):
    if isinstance(value, torch.Tensor):
        yield key, {"tensor": f"{value.dtype}{list(value.shape)}", "values": value.reshape(-1).tolist()}
    elif isinstance(value, Mapping) and value:
        for name, part in value.items():
            part = "<time>" if TIMED.search(str(name)) else part
            yield from flattened(part, f"{key}/{clean(str(name))}", clean)
        yield f"{key}/(order)", clean(" ".join(map(str, value)))
    elif isinstance(value, list | tuple) and value:
        for index, part in enumerate(value):
            yield from flattened(part, f"{key}/{index}", clean)
    else:
        yield key, value if isinstance(value, int | float | None) else clean(str(value))


def observe(case, folder):
    """Call `case`, whose working directory is `folder`."""
    seen, logged, handler = {}, [], logging.Handler()
    handler.emit = lambda entry: logged.append(f"{entry.levelname} {entry.getMessage()}")
    logging.getLogger("fedkeel").addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            seen["returned"] = case()
        except Exception as failure:
            expected = isinstance(failure, fedkeel.Error)
            seen["raised"] = {"type": "fedkeel.Error" if expected else type(failure).__name__, "message": str(failure)}
            if not expected:
                traceback.print_exc(limit=-3)
    logging.getLogger("fedkeel").removeHandler(handler)
    # The others depend on which case first imports a library, or on when garbage is collected.
    passing = DeprecationWarning, FutureWarning, ImportWarning, ResourceWarning
    seen["warnings"] = [f"{w.category.__name__}: {w.message}" for w in caught if not issubclass(w.category, passing)]
    seen["log"] = logged
    paths = sorted(path for path in Path().rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    seen["files"] = {str(path): contents(path) for path in paths}

    def clean(text):
        text = text.replace(str(folder), "<case>").replace(str(folder.parent), "<root>").replace(folder.name, "<case>")
        return MEMORY.sub("<memory>", DURATION.sub("<time>", text))

    return {key: value for name, part in seen.items() for key, value in flattened(part, name, clean)}
