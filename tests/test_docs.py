"""The examples in the README, the docs and the docstrings run as written.

On each page, a block that starts with a comment naming a .py or .toml file is written to that file. Other
`python` blocks run in one namespace, and `sh` blocks in a shell. `console` blocks are not run.
"""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w-]+\.(?:py|toml))\n")
RUNNABLE = [
    page for page in PAGES if any(kind in ("python", "sh") for kind, _ in BLOCK.findall(page.read_text("utf-8")))
]


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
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
        elif kind == "sh" and (shared or "FEDKEEL_SHARED" not in code):
            done = subprocess.run(["sh", "-ec", code], capture_output=True, text=True, stdin=subprocess.DEVNULL)
            assert done.returncode == 0, f"{code}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module", ["fedkeel.api", "fedkeel.core.state"])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed
