"""Sweeps, their LaTeX and figures, and comparisons of what `fit` takes."""

import inspect
import re
import shutil
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest
import tomli_w
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedkeel
from fedkeel import api
from fedkeel.cli.studies import read_sweep
from fedkeel.core import file_names
from fedkeel.reports.latex import latex_table
from fedkeel.studies.columns import folder_of
from fedkeel.studies.grid import Grid
from support import blobs, cli, experiment_in, mlp, scalars, untimed

AWKWARD = r"[a]_b & 5% $x$ #1 {c} ~ ^ \input{d} <|> --- *"


def halving(folder, **changes):
    """At a rate of eta the residual in round t is |1 - eta|^t."""
    data = {"name": "affine", "path": str(scalars(folder, [1.0, 1.0], [-1.0, -1.0]))}
    return {"rounds": 3, "dtype": "float64", "data": data, "local": {"steps": 1}} | changes


def summary(metric="test_accuracy", **variants):
    """Each variant has its seeds' scores, and perhaps more facts."""
    lines = {
        label: {"mark": None, "diverged": 0, "runs": [{"final": {metric: score}} for score in scores], **facts}
        for label, (scores, facts) in variants.items()
    }
    return {"metric": metric, "seeds": [0, 1], "variants": lines}


def test_each_column_has_its_closed_form(tmp_path):
    experiment = halving(tmp_path, sweep={"local": {"lr": [0.5, 0.1]}, "rounds": [7]})
    variants = {"fedavg": {}, "half": {"server.lr": 0.5}}
    found = fedkeel.compare(experiment, variants, seeds=1, sweep={"rounds": [2, 3]})
    assert list(found.columns) == [f"local.lr={lr},rounds={rounds}" for lr in (0.5, 0.1) for rounds in (2, 3)]
    means = [line["mean"] for column in found.columns.values() for line in column.summary["variants"].values()]
    assert means == pytest.approx([(1 - lr * s) ** t for lr in (0.5, 0.1) for t in (2, 3) for s in (1, 0.5)])
    assert str(found).splitlines()[3].split() == ["fedavg", "0.2500", "0.1250", "0.8100", "0.7290"]
    assert not fedkeel.compare(experiment, variants, seeds=1, sweep={"rounds": [], "local.lr": []}).columns


def test_a_sweep_gains_values_and_keeps_its_runs(tmp_path):
    experiment, out = halving(tmp_path), tmp_path / "out"
    first = fedkeel.compare(experiment, "fedavg", seeds=1, sweep={"local.lr": [0.5]}, out=out)
    more = fedkeel.compare(experiment, "fedavg", seeds=1, sweep={"local.lr": [0.1, 0.5]}, out=out, export="tex")
    # With the same seconds, so it was not run again.
    assert more.runs["local.lr=0.5/fedavg"][0].history == first.runs["local.lr=0.5/fedavg"][0].history
    assert r"fedavg & $0.7290$ & $0.1250$ \\" in (out / "table.tex").read_text()
    with pytest.raises(fedkeel.Error, match=r"no comparison\.json"):
        fedkeel.compare(experiment, "fedavg", out=out)


def test_a_variant_that_cannot_take_a_swept_key_is_marked(tmp_path):
    experiment = halving(tmp_path, local={"lr": 0.5, "steps": 2}, rounds=1)
    found = fedkeel.compare(experiment, ["fedavg", "fedprox"], seeds=1, sweep={"algorithm.mu": [0.5, 1.0]})
    # The second step, from x = 1/2, has the gradient (mu - 1) / 2.
    assert [run.final["residual"] for (run,) in found.runs.values()] == pytest.approx([0.25, 0.375, 0.25, 0.5])
    assert "fedavg [without algorithm.mu]" in str(found)
    found = fedkeel.compare(experiment, ["fedavg", "extragradient"], seeds=1, sweep={"local.momentum": [0.0, 0.5]})
    marks = [column.summary["variants"]["extragradient"]["mark"] for column in found.columns.values()]
    assert marks == [None, "without local.momentum"]


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"local.lrr": [0.1]}, "local.lrr is not a known key. Did you mean lr"),
        ({"local.lr": [0.1, -1]}, "local.lr = -1: .*greater than 0"),
        ({"local.lr": 0.1}, "should be a list"),
        ({"local.lr": [0.1, 0.1]}, "twice"),
        ({"local.lr": [float("nan")]}, "cannot take nan"),
        ({"server.lr": [0.1]}, "half sets it too"),
        ({"seed": [1, 2]}, "cannot be swept"),
        ({"local": [{"lr": 0.1}], "local.lr": [0.2]}, "one holds the other"),
        ({"rounds": range(1, 6), "local.steps": range(1, 6)}, "25 columns"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, sweep, words):
    with pytest.raises(fedkeel.Error, match=words):
        fedkeel.compare(halving(tmp_path), {"half": {"server.lr": 0.5}}, sweep=sweep, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_values_on_the_command_line():
    words = ["a=0.1, 2,x", 'b=[],["crop","flip"]', 'c={name="iid"},{name="a,b", n=2}', "d="]
    tables = [{"name": "iid"}, {"name": "a,b", "n": 2}]
    assert read_sweep(words) == {"a": [0.1, 2, "x"], "b": [[], ["crop", "flip"]], "c": tables, "d": []}


@given(st.lists(st.text(max_size=150) | st.sampled_from(["a", "A", "a b", "a/b", "..", "nul"]), unique=True))
def test_every_column_gets_a_folder_of_its_own(values):
    names = [folder_of({"data.path": value}) for value in values]
    assert not file_names.first_clash(names)
    assert not any(map(file_names.obstacle, names))


def test_latex_has_the_mean_the_spread_and_the_best():
    scores = summary(a=([0.5, 0.7], {}), b=([0.9, 0.9], {"diverged": 1}), c=([0.1, None], {"mark": "without adam"}))
    losses = summary("test_loss", a=([3e-6, 5e-6], {}), b=([2.0, 4.0], {}), c=([9.0, 9.0], {"mark": "without adam"}))
    assert latex_table(Grid([{"k": 1}, {"k": 2}], [scores, losses])).splitlines()[7:10] == [
        r"  a & $\mathbf{60.00} \pm 14.14$ & $(\mathbf{4.00} \pm 1.41) \times 10^{-6}$ \\",
        r"  b & $90.00 \pm 0.00$\textsuperscript{\dag} & $3.000 \pm 1.414$ \\",
        r"  c {[}without adam{]} & -- & $9.000 \pm 0.000$ \\",
    ]
    assert "mathbf" not in latex_table(Grid([{}], [summary("test_mine", a=([1, 2], {}), b=([3, 4], {}))]))


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and pdftotext")
def test_latex_compiles_and_names_stay_text(tmp_path):
    own = summary(**{"x": ([0.5, 0.7], {"diverged": 1}), AWKWARD: ([0.1, 0.2], {"mark": "without a_b"})})
    (tmp_path / "table.tex").write_text(latex_table(Grid([{"a_b": '"é" `c`'}], [own])), "utf-8")
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}\tiny\input{table}\end{document}"
    (tmp_path / "page.tex").write_text(page)
    subprocess.run(["pdflatex", "-halt-on-error", "page"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    text = subprocess.check_output(["pdftotext", "-raw", "page.pdf", "-"], cwd=tmp_path, text=True)
    assert all(part in text.replace(" ", "") for part in ("&5%", "#1{c}", r"\input{d}<|>---*", "60.00±14.14"))


@pytest.mark.slow
def test_one_file_and_one_command_give_a_table_and_a_figure(tmp_path):
    pytest.importorskip("matplotlib")
    experiment = experiment_in(tmp_path, rounds=2, partition={"name": "dirichlet", "clients": 3})
    experiment |= {
        "sweep": {"partition": {"alpha": [0.1, 5]}},
        "compare": {"fedavg": {}, "a_b": {"local": {"lr": 0.2}}},
    }
    (tmp_path / "e.toml").write_text(tomli_w.dumps(experiment))
    flags = ["--seeds", "2", "--metric", "accuracy,loss", "--export", "tex,svg", "--out", "out"]
    assert (done := cli("compare", "e.toml", *flags, cwd=tmp_path)).returncode == 0, done.stderr
    plain = experiment | {"partition": {"name": "dirichlet", "clients": 3, "alpha": 5}, "local": {"lr": 0.2}}
    losses = [fedkeel.run(plain | {"seed": seed}).final["test_loss"] for seed in (0, 1)]
    (row,) = (line for line in (tmp_path / "out/table.tex").read_text().splitlines() if r"a\_b" in line)
    shown = [float(number) for number in re.findall(r"[\d.]+", row.split("&")[4])]
    assert shown == pytest.approx([np.mean(losses), np.std(losses, ddof=1)], abs=5e-4)
    figure = (tmp_path / "out/figure.svg").read_text()
    assert all(words in figure for words in ("partition.alpha = 0.1", "partition.alpha = 5", "a_b", "test loss"))


@dataclass(frozen=True, kw_only=True)
class Mine(fedkeel.FedProx):
    name = ""


@pytest.mark.slow
def test_each_run_of_a_module_is_what_fit_gives(tmp_path):
    def lowest(updates):
        return updates.amin(0)

    model, (*clients, test), seen = mlp(), blobs([20, 30, 25]), []
    keys = {"rounds": 2, "test": test, "local_lr": 0.2, "loss": torch.nn.CrossEntropyLoss(label_smoothing=0.1)}
    keys |= {"metrics": {"top": lambda outputs, targets: outputs.max()}, "extra_tests": {"own": clients[0]}}
    algorithms = {"a": "fednova", "b": fedkeel.FedAdam(lr=0.03), "c": Mine(mu=0.5), "d": {"aggregator": lowest}}
    alike = [{"algorithm": algorithms[label]} for label in "abc"] + [algorithms["d"]]
    more = {"metric": ["max:top", "own_accuracy"], "callbacks": [lambda line, model: seen.append(line["round"])]}
    found = fedkeel.compare(model, clients, algorithms, seeds=1, seed=4, out=tmp_path, export="tex", **keys, **more)
    for (run,), own in zip(found.runs.values(), alike, strict=True):
        assert untimed(run.history) == untimed(fedkeel.fit(model, clients, seed=4, **keys, **own).history)
    assert seen == [1, 2] * 4
    best = max(found.runs, key=lambda label: found.runs[label][0].final["test_top"])
    assert rf"  {best} & $\mathbf" in (tmp_path / "table.tex").read_text()
    assert "own accuracy" in str(found)


def test_compare_takes_every_argument_of_fit():
    shared = {*inspect.signature(api.fit_experiment).parameters, "out", "resume", "progress", "log_to"}
    for name in inspect.signature(fedkeel.fit).parameters.keys() - shared:
        assert api._experiment_key("compare", name) == name


@pytest.mark.slow
def test_objects_are_tuned_in_the_fields_left_at_their_defaults():
    *clients, test = blobs([30, 30, 20])
    algorithms = [Mine(), fedkeel.FedProx(mu=0.5)]
    keys = {"rounds": 1, "test": test, "engine_kernel": "loop", "seeds": 1, "tune": True, "trials": 2}
    found = fedkeel.compare(mlp(), clients, algorithms, sweep={"local.lr": [0.1]}, **keys)
    searched = {label: set(run.settings) for label, (run,) in found.columns["local.lr=0.1"].runs.items()}
    assert searched == {"Mine": {"algorithm.mu", "server.lr"}, "fedprox": {"server.lr"}}


def test_an_objects_fields_win_over_the_experiments(tmp_path):
    experiment = halving(tmp_path, local={"lr": 0.5, "steps": 1}, server={"lr": 0.1})
    found = fedkeel.compare(experiment, [fedkeel.FedAvg(), "fedprox"], seeds=1)
    assert [run.final["residual"] for (run,) in found.runs.values()] == pytest.approx([0.5**3, 0.95**3])
    with pytest.raises(fedkeel.Error, match=r"file\.py:Class"):
        fedkeel.compare(experiment, [Mine()])
    with pytest.raises(fedkeel.Error, match="rounds only with a module"):
        fedkeel.compare(experiment, ["fedavg"], rounds=2)
