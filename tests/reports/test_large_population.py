"""The page and the doctor on clients that are made on demand."""

import numpy as np
import pytest
from reports.pages import Page

import fedkeel
from fedkeel.data.population import Population
from support import mlp


def rows_of(client):
    x = np.random.default_rng(client).standard_normal((10, 6), np.float32)
    return x, x[:, :3].argmax(1)


@pytest.mark.slow
def test_the_page_says_that_it_shows_a_panel_and_the_doctor_goes_by_the_records(tmp_path, monkeypatch):
    monkeypatch.setattr("fedkeel.data.population.PANEL_CLIENTS", 50)
    clients, attack = Population(rows_of, [10] * 100_000), {"attack_name": "nan", "attack_clients": 10_000}
    with pytest.warns(fedkeel.RunWarning):
        result = fedkeel.fit(mlp(), clients, rounds=2, clients_per_round=200, out=tmp_path, **attack)
    assert "These are a random 50 of the 100,000 clients." in Page(tmp_path / "report.html").html.text
    diagnosis = fedkeel.doctor(result, fix=True, model=mlp(), clients=clients)
    attackers = {client for client in result.records["client"].to_pylist() if int(client) >= 90_000}
    assert attackers and attackers <= set(diagnosis.findings[0].clients)
    assert diagnosis.fixed is None and "made on demand" in diagnosis.notes[0]
