import pytest
import torch

import fedkeel
from fedkeel.testing import check_algorithm

CLIENTS = [(torch.ones(4, 1), torch.ones(4, 1))]


def _fit(*arguments, **settings):
    return fedkeel.fit(torch.nn.Linear(1, 1), CLIENTS, *arguments, rounds=1, **settings)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: fedkeel.load(None), "folder should be a path"),
        (lambda: fedkeel.load("run", model="mlp"), "model should be a torch.nn.Module"),
        (lambda: fedkeel.init(["a.csv"]), "data should be a path"),
        (lambda: _fit(out=True), "out should be a path"),
        (lambda: _fit("fedprox", algorithm_name="scaffold"), "Its argument is called algorithm"),
        (lambda: fedkeel.solve(torch.sub, torch.ones(1), CLIENTS, rounds=1, sead=1), "solve has no setting"),
        (lambda: check_algorithm(fedkeel.FedAvg), "takes an instance"),
    ],
)
def test_a_wrong_argument_is_named(call, complaint):
    with pytest.raises(fedkeel.Error, match=complaint):
        call()


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(fedkeel.RunWarning) as caught:
        _fit(local_lr=1e38, local_steps=5)
    assert {notice.filename for notice in caught} == {__file__}


def test_every_public_name_loads():
    assert all(getattr(fedkeel, name).__name__ == name for name in fedkeel.__all__)
