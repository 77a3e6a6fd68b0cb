import pytest
import torch

from fedkeel.core.workers import WorkerPool


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """As inside a run. On arrays this small, PyTorch's threads would only wait for one another."""
    with WorkerPool(1, torch.device("cpu")):
        yield
