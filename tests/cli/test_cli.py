import sys

import pytest
import tomli_w

import fedkeel
from fedkeel.cli import main
from fedkeel.config import catalogue
from fedkeel.config.parse import parse
from fedkeel.config.tables import examples, read_tables
from support import cli, experiment_in


@pytest.fixture
def invoke(monkeypatch, capsys, tmp_path):
    """The command line within this process: its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.toml").write_text(tomli_w.dumps(experiment_in(tmp_path)))

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedkeel", *arguments])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return invoke


def test_digits_reaches_ninety_percent(tmp_path):
    done = cli("run", "digits", cwd=tmp_path)
    assert done.returncode == 0
    assert "round 100/100" in done.stderr
    assert "Finished 100 rounds" in done.stdout
    assert "runs/digits" in done.stdout
    assert fedkeel.load(tmp_path / "runs" / "digits").final["test_accuracy"] >= 0.9


def test_a_second_run_gets_its_own_folder_and_resume_finds_the_latest(invoke):
    assert invoke("run", "small.toml", "--resume")[0] == 2
    assert [invoke("run", "small.toml")[0] for _ in range(2)] == [0, 0]
    assert invoke("run", "small.toml", "--resume", "--set", "rounds=8")[0] == 0
    assert invoke("run", "runs/small", "--resume", "--set", "rounds=7")[0] == 0
    assert [len(fedkeel.load(folder).history) for folder in ("runs/small", "runs/small-2")] == [7, 8]


def test_bad_input_is_one_line_and_status_2(invoke):
    for arguments in (["small.toml", "--set", "local.lrr=1"], ["digit"], ["small.toml", "--set", "rounds"]):
        status, out, error = invoke("run", *arguments)
        assert (status, out, error.count("\n")) == (2, "", 1)
        assert error.startswith("Error: ")


def test_divergence_is_status_3_with_advice(invoke):
    status, out, error = invoke("run", "small.toml", "--set", "local.lr=1e30", "--out", "run")
    assert status == 3
    assert "Diverged" in out
    assert "smaller local.lr" in error


def test_list_names_every_choice(invoke):
    status, out, _ = invoke("list")
    listed = {line.split()[0] for line in out.splitlines() if line.startswith("  ")}
    assert status == 0
    assert {*examples(), *catalogue.algorithms(), *catalogue.sources(), *catalogue.models(), "mean"} <= listed


@pytest.mark.parametrize("name", examples())
def test_bundled_examples_are_valid(name):
    assert parse(read_tables(name)).general.rounds > 1


def test_text_from_the_user_cannot_command_the_terminal(invoke):
    status, _, error = invoke("run", "small.toml", "--set", "local.\x1b[2J=1")
    assert status == 2
    assert r"local.\x1b[2J" in error
