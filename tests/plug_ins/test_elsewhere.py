"""Plug-ins across sites, in studies and under the doctor."""

import own_plug_ins as papers
import pytest
from transports.sites.in_process import Sites, assert_same_history, assert_same_models, simulated, small

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.core.sources import sources_of
from fedkeel.transports.sites.run_config import references_in

FILE = papers.__file__


@pytest.mark.slow
def test_the_coordinator_runs_an_aggregator_a_sampler_and_callbacks_and_resumes_them(tmp_path):
    clients = {"per_round": 2, "sampling": f"{FILE}:power_of_choice", "sampling_args": {"d": 3}}
    experiment = small(tmp_path, aggregator={"name": f"{FILE}:FoolsGold"}, clients=clients)
    sites, rounds = Sites(experiment, tmp_path), []
    sites.run(tmp_path / "run", rounds=2, horizon=3)
    ours = sites.run(tmp_path / "run", resume=True, callbacks=[lambda line, model: rounds.append(line["round"])])
    assert_same_models(ours, theirs := simulated(experiment))
    assert_same_history(ours, theirs)
    assert rounds == [3]


def test_a_deployment_would_copy_a_callbacks_file():
    tables = read_tables({"callbacks": [{"name": f"{FILE}:Patience", "args": {"rounds": 1}}]})
    assert [str(path) for path in sources_of(references_in(tables))] == [FILE]


@pytest.mark.parametrize(
    "tables",
    [
        {"metrics": {"top2": f"{FILE}:top_k"}},
        {"extra_tests": {"noisy": f"{FILE}:noisy"}},
        {"aggregator": papers.norm_bound},
        {"attack": {"name": "backdoor"}},
    ],
)
def test_what_sites_cannot_run_is_refused(tmp_path, tables):
    with pytest.raises(fedkeel.Error, match=rf"{next(iter(tables))}\S* cannot be used across sites"):
        Sites(small(tmp_path, **tables), tmp_path)


@pytest.mark.slow
def test_each_run_of_a_comparison_starts_with_a_new_instance(tmp_path):
    experiment = papers.everything(FILE, 3) | {"aggregator": papers.FoolsGold(), "metrics": {"top2": papers.top_k}}
    fedkeel.compare(experiment, ["fedavg", "fedprox"], seeds=1, metric="max:top2", workers=1, out=tmp_path)
    compared = [fedkeel.load(path.parent) for path in tmp_path.rglob("summary.json")]
    assert len(compared) == 2
    for result in compared:
        assert result.final == fedkeel.run(experiment | {"algorithm": {"name": result.summary["algorithm"]}}).final


@pytest.mark.slow
def test_the_doctor_runs_controls_with_files_and_says_why_it_cannot_with_objects(tmp_path):
    calls = []
    experiment = small(tmp_path, aggregator={"name": f"{FILE}:norm_bound"}, metrics={"top2": f"{FILE}:top_k"})
    fedkeel.run(experiment | {"callbacks": [lambda line, model: calls.append(line)]}, tmp_path / "file")
    assert fedkeel.doctor(tmp_path / "file").controls and len(calls) == 3
    fedkeel.run(experiment | {"aggregator": papers.norm_bound}, tmp_path / "object")
    assert "aggregator.name was a Python object" in " ".join(fedkeel.doctor(tmp_path / "object").notes)
