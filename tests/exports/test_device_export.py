"""`--format device`. Its sources are built and run in tests/ondevice/test_builds.py."""

import json

import numpy as np
import pytest
import torch
from device_models import built, clients_of, needs_runtime
from torch import nn

import fedkeel
from fedkeel.ondevice import library


def trained(name="mlp", **settings):
    model, shape = built(name)
    return fedkeel.fit(model, clients_of(shape), rounds=1, **settings)


@needs_runtime
def test_a_saved_runs_plan_is_the_one_that_its_devices_had(tmp_path):
    result = trained("every layer", engine_name="device", loss=nn.CrossEntropyLoss(), out=tmp_path / "run")
    card = fedkeel.load(tmp_path / "run", model=built("every layer")[0]).export(tmp_path / "app", "device")
    plan, request = ((tmp_path / "app" / name).read_bytes() for name in ("plan.bin", "request.bin"))
    assert plan[16:24][::-1].hex() == result.summary["device"]["plan"]
    weights = torch.cat([each.detach().flatten() for each in result.model.parameters() if each.requires_grad])
    assert np.array_equal(np.frombuffer(request, "<f4", offset=168), weights)
    assert f"a block of {result.summary['device']['peak_bytes']:,} bytes" in card.read_text()


def test_a_tables_export_has_its_preprocessing_and_needs_no_compiler(tmp_path, monkeypatch):
    rows = [f"s{i % 2},{i / 7},{'abc'[i % 3]},{i % 5 * 1.5}\n" for i in range(40)]
    (tmp_path / "table.csv").write_text("".join(["site,dose,kind,level\n", *rows]))
    data = {"name": "table", "path": str(tmp_path / "table.csv"), "target": "level", "client": "site"}
    fedkeel.run({"rounds": 1, "data": data, "model": {"name": "linear"}}, out=tmp_path / "run")
    monkeypatch.setattr(library, "library", lambda: None)
    card = fedkeel.load(tmp_path / "run").export(tmp_path / "app.v1", "device").read_text()
    assert "the plan was not run" in card and "`mse`" in card
    exported, kept = (json.loads((tmp_path / name / "preprocessing.json").read_text()) for name in ("app.v1", "run"))
    assert exported == kept


def test_it_takes_an_empty_folder_and_never_deletes_other_files(tmp_path):
    result, out = trained(), tmp_path / "app"
    out.mkdir()
    result.export(out, "device").unlink()
    (out / "main.c").write_text("mine")
    with pytest.raises(fedkeel.Error, match="app exists"):
        result.export(out, "device")
    result.export(out, "device", overwrite=True)
    assert (out / "main.c").read_text() == "mine"
    with pytest.raises(fedkeel.Error, match="is a file"):
        result.export(out / "main.c", "device", overwrite=True)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"algorithm": "scaffold"}, "scaffold"),
        ({"local_class_weight": "balanced"}, "local.class_weight"),
        ({"dtype": "float64"}, "float64"),
        ({"loss": lambda outputs, y: outputs.square().mean()}, "loss is one of your own"),
    ],
)
def test_what_is_refused_leaves_nothing(settings, named, tmp_path):
    with pytest.raises(fedkeel.Error, match=named):
        trained(**settings).export(tmp_path / "app", "device")
    assert not any(tmp_path.iterdir())
