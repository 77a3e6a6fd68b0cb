"""The examples in the README, the docs and the docstrings run as written, and the links lead somewhere.

On each page, a block that starts with a comment naming a .py or .toml file is written to that file. Other
`python` blocks run in one namespace, and `sh` blocks as commands. `console` blocks are not run.
"""

import doctest
import importlib
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w-]+\.(?:py|toml))\n")
RUNNABLE = [
    page for page in PAGES if any(kind in ("python", "sh") for kind, _ in BLOCK.findall(page.read_text("utf-8")))
]
NEED_DATA_AND = {"fine-tuning.md": ["peft"], "hand-over.md": ["onnxscript", "onnxruntime"]}
IN_A_SHELL = {"tutorial.md", "README.md"}
"""On other pages, plain fedkeel commands run in this process, since each would spend most of its time on imports."""


def _is_only_fedkeel(code):
    return "$" not in code and all(line.startswith("fedkeel ") for line in code.replace("\\\n", "").splitlines())


def _run_here(code, monkeypatch):
    from fedkeel.cli import main

    for line in code.replace("\\\n", "").splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
        with pytest.raises(SystemExit) as ended, warnings.catch_warnings():
            main()
        assert not ended.value.code, line


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    if page.name in NEED_DATA_AND:
        if lacking := [name for name in NEED_DATA_AND[page.name] if not importlib.util.find_spec(name)]:
            pytest.skip(f"It needs {lacking[0]}.")
        if "FEDKEEL_SHARED" not in os.environ:
            pytest.skip("It needs the real data that FEDKEEL_SHARED names.")
    if shared := os.environ.get("FEDKEEL_SHARED"):
        monkeypatch.setenv("FEDKEEL_SHARED", str(Path(shared).absolute()))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {}
    for kind, code in BLOCK.findall(page.read_text("utf-8")):
        if named := FILE_NAME.match(code):
            Path(named[1]).write_text(code)
            importlib.invalidate_caches()
        elif kind == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif kind == "sh" and page.name not in IN_A_SHELL and _is_only_fedkeel(code):
            _run_here(code, monkeypatch)
        elif kind == "sh" and (shared or "FEDKEEL_SHARED" not in code):
            done = subprocess.run(["sh", "-ec", code], capture_output=True, text=True, stdin=subprocess.DEVNULL)
            assert done.returncode == 0, f"{code}\n{done.stderr}"


def _prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def _links(page):
    """Each as a file and an anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@cache
def _anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{repeat}" if repeat else slug for slug, count in slugs.items() for repeat in range(count)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    links = _links(page)
    assert [file.name for file, _ in links if not file.exists()] == []
    assert [f"{file.name}#{anchor}" for file, anchor in links if anchor and anchor not in _anchors(file)] == []


def test_the_index_has_every_page():
    index = ROOT / "docs" / "README.md"
    assert set(index.parent.glob("*.md")) - {file for file, _ in _links(index)} == {index}


@pytest.mark.parametrize("module", ["fedkeel.api", "fedkeel.core.state"])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed
