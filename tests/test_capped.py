"""The caps that the fuzz tests rely on do stop what they should."""

from contextlib import suppress

import numpy as np
import pytest
from capped import capped, one_case

import fedkeel
from fedkeel.errors import blame


def spin():
    while True:
        pass


def slow_case():
    with one_case(0.05):
        spin()


def disguised_allocation():
    with suppress(fedkeel.Error), one_case(), blame(fedkeel.Error, "Reading failed"):
        np.empty(200 << 20, np.uint8)


def test_work_within_the_caps_returns_its_value():
    assert capped(lambda: int(np.ones(10 << 20, np.uint8).sum()), megabytes=100) == 10 << 20


@pytest.mark.parametrize(
    ("work", "complaint"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: bytearray(200 << 20), "MemoryError"),
        (slow_case, "took over"),
        (disguised_allocation, "more memory"),
        pytest.param(spin, "ended with status", marks=pytest.mark.slow),
    ],
)
def test_work_past_a_cap_fails_the_test(work, complaint):
    with pytest.raises(pytest.fail.Exception, match=complaint):
        capped(work, seconds=1, megabytes=100)
