"""The generated reference is current, and nothing that was promised is gone."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import fedkeel
from fedkeel.config import catalogue, registry

STALE = "Run python docs/generate.py."


@pytest.fixture(scope="module")
def generate():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent.parent / "docs")
        yield importlib.import_module("generate")


def test_the_generated_pages_are_current(generate):
    assert [path.name for path, text in generate.pages().items() if path.read_text("utf-8") != text] == [], STALE


def test_every_key_has_a_meaning(generate):
    keys = list(generate.generators()["keys"].every_key())
    assert [f"{owner}: {key.name}" for owner, key in keys if not key.meaning] == [], "Describe it under Args."
    assert {owner.split()[0] for owner, _ in keys} >= set(registry.tables()) - {
        "rates",
        "metrics",
        "extra_tests",
        "callbacks",
    }


def test_nothing_that_was_promised_is_gone(generate):
    promised, offered = generate.promised(), generate.promises()
    assert sorted(promised - offered) == [], "Users rely on these: see docs/promises.md."
    assert sorted(offered - promised) == [], STALE


def test_every_exported_name_is_in_the_reference(generate):
    assert {f"python fedkeel.{name}" for name in fedkeel.__all__} <= generate.promised()


def test_every_algorithm_but_the_baselines_has_an_exported_class(generate):
    exported = {kind.name for kind in generate.generators()["api"].algorithms().values()}
    assert set(catalogue.algorithms()) - exported == {"local", "centralized"}


def _help_in_a_new_process(setup, commands):
    """What is printed, and the heavy libraries that were loaded to print it."""
    program = f"""
import contextlib, sys
{setup}
for command in sys.argv[1:]:
    sys.argv = [*command.split(), "--help"]
    with contextlib.suppress(SystemExit):
        main()
print(*{{"torch", "numpy", "pydantic", "pyarrow", "rich"}} & set(sys.modules), file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", program, *commands], capture_output=True, text=True, check=True)
    return done.stdout, set(done.stderr.split())


def test_no_commands_help_loads_anything_heavy(generate):
    commands = [name for name, _ in generate.generators()["commands"].commands()]
    shown, loaded = _help_in_a_new_process("from fedkeel.cli import main", commands)
    # The later typers load pydantic themselves, for the smallest program that has a command.
    smallest = "import typer; main = typer.Typer(); main.callback()(lambda: 0); main.command('run')(lambda: 0)"
    assert loaded <= _help_in_a_new_process(smallest, ["smallest run"])[1] & {"pydantic"}
    assert shown.count("Usage: fedkeel") == len(commands)
    assert "\\[" not in shown
