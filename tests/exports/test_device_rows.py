"""That an export, a server and a simulation agree on what a device's rows mean."""

import re
import struct

import numpy as np
import pytest
import torch
from device_models import needs_runtime
from PIL import Image
from torch import nn

import fedkeel
from fedkeel.devices import Server
from fedkeel.ondevice import library

pytestmark = needs_runtime


def table(path, shift=0, labels="pq"):
    rows = [
        f"s{i % 2},{i / 7 + shift if i % 5 else ''},{['a', 'b', 'a', ''][i % 4]},{'yes' if i % 3 else 'no'},"
        f"2024-01-{1 + i % 9:02},{labels[i % 3 % 2]}\n"
        for i in range(40)
    ]
    path.write_text("".join(["site,dose,colour,smokes,when,outcome\n", *rows]))
    data = {"name": "table", "path": str(path), "target": "outcome", "client": "site"}
    return {"rounds": 1, "data": data, "model": {"name": "linear"}, "clients": {"per_round": 2}}


def test_a_server_has_the_exports_plan_only_with_its_preprocessing(tmp_path):
    experiment, app = table(tmp_path / "first.csv"), tmp_path / "app"
    fedkeel.run(experiment, out=tmp_path / "run")
    fedkeel.load(tmp_path / "run").export(app, "device")
    exported = (app / "plan.bin").read_bytes(), (app / "preprocessing.json").read_bytes()
    other = table(tmp_path / "other.csv", shift=3)
    for same in experiment, other | {"seed": 4, "model": {"name": "linear", "weights": str(tmp_path / "run")}}:
        with Server(same) as server:
            assert (server.plan, server.preprocessing) == exported
    for unlike in other, experiment | {"seed": 4}, table(tmp_path / "swapped.csv", labels="qr"):
        with Server(unlike) as server, pytest.raises(library.Refusal, match="other preprocessing"):
            library.block_bytes(exported[0], server.request("phone"))


def test_the_readmes_formulas_give_the_models_inputs(tmp_path):
    result = fedkeel.run(table(tmp_path / "table.csv"))
    result.export(tmp_path / "app", "device")
    readme = (tmp_path / "app" / "README.md").read_text()
    listed = re.findall(r"^\| (\d+) \| `(\w+)` \| (.*) \|$", readme, re.MULTILINE)
    assert [int(position) for position, *_ in listed] == list(range(7))

    def by_the_readme(formula, x):
        if formula.startswith("1 if it is missing"):
            return x is None
        if formula.startswith("1 if"):
            return x == formula.split("`")[1]
        return 0 if x is None else eval(formula.split("`")[1], {"x": x})

    taken = []
    hook = nn.modules.module.register_module_forward_pre_hook(lambda _, given: taken.append(given[0]))
    with hook:
        result.predict(
            {"dose": [2.5, None], "colour": [None, "b"], "smokes": ["yes", "no"], "when": ["2024-01-04"] * 2}
        )
    rows = {"dose": [2.5, None], "colour": [None, "b"], "smokes": [1, 0], "when": [19726] * 2}
    expected = [[by_the_readme(formula, rows[column][i]) for _, column, formula in listed] for i in range(2)]
    np.testing.assert_allclose(taken[-1], expected, atol=1e-6)
    assert "| 1 | `q` |" in readme and "fedkeel.devices.Server" in readme


@pytest.mark.parametrize("source", ["images", "mnist", "arrays", "tensors", "floats"])
def test_bytes_mean_what_they_did_in_the_run(source, tmp_path):
    x = np.random.default_rng(0).integers([[[60]], [[150]], [[256]]], size=(8, 3, 8, 8), dtype=np.uint8)
    y = np.arange(8) % 2
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    tables = {"rounds": 1, "model": {"name": "linear"}, "partition": {"name": "iid", "clients": 1}}
    if source == "images":
        for i, pixels in enumerate(x):
            (folder := tmp_path / "photos" / "ab"[y[i]]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.transpose(1, 2, 0)).save(folder / f"{i}.png")
        data = {"name": "images", "path": str(tmp_path / "photos"), "size": [8, 8], "test_fraction": 0}
        floats = (x - x.mean((0, 2, 3), keepdims=True)) / x.std((0, 2, 3), keepdims=True)
    elif source == "arrays":
        np.savez(tmp_path / "rows.npz", x=x, y=y)
        data, floats = {"name": "arrays", "path": str(tmp_path / "rows.npz")}, x.astype(np.float32)
    elif source == "mnist":
        x = x.reshape(8, 1, 24, 8)
        for part in "train", "t10k":
            (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 8, 24, 8) + x.tobytes())
            (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 8) + bytes(y.tolist()))
        data, floats = {"name": "mnist", "path": str(tmp_path)}, x / 255
    if source in ("images", "mnist", "arrays"):
        fedkeel.run(tables | {"data": data}, out=tmp_path / "run")
        saved = fedkeel.load(tmp_path / "run")
    else:
        floats = x.astype(np.float32)
        rows = torch.tensor(x if source == "tensors" else floats), torch.tensor(y)
        fedkeel.fit(model, [rows], rounds=1, local_lr=1e-6, out=tmp_path / "run")
        saved = fedkeel.load(tmp_path / "run", model=model)
    saved.export(tmp_path / "app", "device")
    plan, request = ((tmp_path / "app" / name).read_bytes() for name in ("plan.bin", "request.bin"))

    def residual(inputs):
        return np.frombuffer(library.visit(plan, request, inputs, y).reply, "<f4", offset=72)

    if source == "floats":
        with pytest.raises(library.Refusal, match="cannot be bytes"):
            residual(x)
    else:
        assert np.linalg.norm(residual(x) - residual(floats)) < 1e-4 * np.linalg.norm(residual(floats))
