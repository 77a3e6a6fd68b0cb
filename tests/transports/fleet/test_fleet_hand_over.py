"""From a rehearsal or a trained model to a `fedkeel.devices.Server`, and what is said of its run afterwards."""

import pytest
from torch import nn
from transports.fleet.fleets import ROWS, devices, experiment, model_of, needs_runtime, take_part, weights

import fedkeel
from fedkeel.devices import Server

pytestmark = needs_runtime


@pytest.mark.parametrize("engine", ["local", "device"])
def test_a_rehearsals_folder_is_served_as_it_is(tmp_path, engine):
    tables = experiment(tmp_path, "abc", engine={"name": engine}, rounds=1)
    # The preprocessing is fitted to the training rows, and the partition decides which those are.
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{row**2 / 7},{'ab'[row % 2]}\n" for row in range(60)))
    tables["data"] = {"name": "table", "path": str(tmp_path / "rows.csv"), "target": "y"}
    tables["partition"] = {"name": "iid", "clients": 4}
    fedkeel.run(tables, tmp_path / "run").export(tmp_path / "app", format="device")
    with Server(tmp_path / "run", tmp_path / "served") as server:
        assert server.plan == (tmp_path / "app/plan.bin").read_bytes() and server.request("a")


def test_each_refusal_of_a_module_names_the_route_that_works(tmp_path):
    module, clients = nn.Linear(5, 3), list(ROWS.values())
    trained = fedkeel.fit(module, clients, rounds=1, out=tmp_path / "run")
    as_objects = [experiment(tmp_path, model=model) for model in (module, {"name": module})]
    for given in tmp_path / "run", module, *as_objects:
        with pytest.raises(fedkeel.Error, match=r"file\.py:thing.*model\.weights"):
            Server(given)
    with pytest.raises(fedkeel.Error, match=r"file\.py:thing.*model\.weights"):
        fedkeel.fit(module, clients, rounds=1, engine_name="fleet")
    (tmp_path / "net.py").write_text("from torch import nn\ndef net(): return nn.Linear(5, 3)")
    model = {"name": f"{tmp_path}/net.py:net", "weights": str(tmp_path / "run")}
    with Server(experiment(tmp_path, model=model)) as server:
        assert (model_of(server.request("a")) == weights(trained)).all()


def test_the_card_and_the_doctor_say_that_devices_held_the_rows(tmp_path):
    with Server(experiment(tmp_path), tmp_path / "run") as server:
        take_part(server, devices("abc"), 2)
    server.close().export(tmp_path / "app", format="device")
    card = (tmp_path / "app.md").read_text()
    assert "The run met 3 devices. The server's own rows come from `rows-.npz`" in card and "held by" not in card
    notes = str(fedkeel.doctor(tmp_path / "run"))
    assert "their devices" in notes and "sites" not in notes + card
