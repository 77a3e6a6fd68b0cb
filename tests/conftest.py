import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["last_skipped"]

settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data sets, which are not part of the project."""
    folder = os.environ.get("FEDKEEL_SHARED")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real data: set FEDKEEL_SHARED to the folder that holds it")
    return Path(folder).absolute()
