import pytest
import torch

from fedkeel.core.workers import LocalEngine


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """As inside a run. On arrays this small, PyTorch's threads would only wait for one another."""
    with LocalEngine(1, torch.device("cpu")):
        yield
