import os
import re
import subprocess
import sys
from pathlib import Path


def test_what_was_skipped_runs_again_and_nothing_else(tmp_path):
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('an_extra')\ndef test_a(): pass\n")
    (tmp_path / "test_part.py").write_text(
        "import pytest\ndef test_b(): pytest.importorskip('an_extra')\ndef test_b_too(): pass\n"
    )

    def passed(*options):
        command = [sys.executable, "-m", "pytest", "-p", "last_skipped", "-rp", *options]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_ADDOPTS": ""}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
        return set(re.findall(r"^PASSED \S+::(\w+)", done.stdout, re.MULTILINE))

    assert passed("-n", "1") == {"test_b_too"}
    (tmp_path / "an_extra.py").touch()
    assert passed("--last-skipped") == {"test_a", "test_b"}
