"""Pages of runs that failed, have not ended or are damaged, and requests that cannot be met."""

import json

import pytest
from reports.pages import Page, made_up_run

import fedkeel
from fedkeel.reports import write
from support import QUADRATICS, affine, experiment_in


def test_a_diverged_run_says_so_first(tmp_path):
    with pytest.warns(fedkeel.RunWarning, match="diverged"):
        result = affine(QUADRATICS, rounds=200, lr=50.0, out=tmp_path / "run")
    page = Page(tmp_path / "run/report.html")
    assert page.verdict.startswith(f"Diverged after {len(result.history)} round")
    assert "The run diverged" in page.verdict


def test_a_running_run_is_shown_up_to_its_last_whole_line(copy):
    summary = json.loads((copy / "summary.json").read_text())
    (copy / "summary.json").write_text(json.dumps(summary | {"status": "running", "rounds": 0, "final": {}}))
    with (copy / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"round": 7, "train_lo')
    page = Page(fedkeel.report(copy))
    assert page.verdict.startswith("Still running, or killed, after 6 rounds")
    assert page.html.select_one(".tiles dd").text == f"{summary['final']['test_accuracy']:.4g}"


@pytest.mark.parametrize(
    "damaged",
    ["summary.json", "experiment.toml", "metrics.jsonl", "clients.parquet", "records/*.parquet", "records/probes/*"],
)
def test_a_damaged_file_is_named_and_the_rest_is_shown(copy, damaged):
    path = min(copy.glob(damaged))
    path.write_bytes(b"\xff{ not this\n" + path.read_bytes()[:-9])
    with pytest.warns(fedkeel.RunWarning, match=path.name):
        page = Page(fedkeel.report(copy))
    assert path.name in page.verdict
    assert "accuracy" in page.figures


def test_a_run_without_a_round_has_a_page(tmp_path):
    page = Page(fedkeel.report(made_up_run(tmp_path / "run", [], "running")))
    assert "No round has been recorded." in page.html.text


def test_a_page_runs_none_of_the_users_code(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(6, 3)\n")
    fedkeel.run(experiment_in(tmp_path, rounds=1, model={"name": f"{tmp_path}/net.py:build"}), tmp_path / "run")
    before = (tmp_path / "run/report.html").read_bytes()
    for source in tmp_path.rglob("net.py"):
        source.write_text("raise SystemExit")
    (tmp_path / "rows.npz").unlink()
    assert fedkeel.report(tmp_path / "run").read_bytes() == before


def test_a_page_that_cannot_be_made_does_not_fail_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "render", lambda content: 1 / 0)
    with pytest.warns(fedkeel.RunWarning, match="The run is whole, but its report was not written.*ZeroDivisionError"):
        result = fedkeel.run(experiment_in(tmp_path), tmp_path / "run")
    assert result.status == fedkeel.load(tmp_path / "run").status == "finished"


def test_bad_requests_are_refused_and_overwrite_nothing(copy, tmp_path):
    (mine := tmp_path / "mine.html").write_text("<p>mine</p>")
    (tmp_path / "empty").mkdir()
    for runs, keywords, complaint in [
        ([], {}, "at least one"),
        ([[copy]], {}, "not a list"),
        ([tmp_path / "nowhere"], {}, "There is no run folder"),
        ([tmp_path / "empty"], {}, "holds none"),
        ([mine], {}, "not a run folder"),
        ([copy], {"out": mine}, "not an earlier report"),
        ([copy], {"out": copy / "summary.json"}, "should end in .html"),
        ([copy], {"out": mine / "page.html"}, "Cannot write"),
        ([copy], {"export": "cvs"}, "The choices are: svg, pdf, csv"),
    ]:
        with pytest.raises(fedkeel.Error, match=complaint):
            fedkeel.report(*runs, **keywords)
    assert mine.read_text() == "<p>mine</p>"
    assert not (copy / "report.html").exists()
