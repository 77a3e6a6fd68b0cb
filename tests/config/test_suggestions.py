"""An unknown key gets a suggestion only when one is close."""

import pytest

from fedkeel.core.options import keys_of, nearest
from fedkeel.server.settings import LocalTraining

KEYS = ["lr", "lr_decay", "epochs", "steps", "batch_size", "optimizer", "momentum", "clip", "rho", "tau", "mu"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("rl", "lr"),
        ("LR", "lr"),
        ("tao", "tau"),
        ("batch", "batch_size"),
        ("num_steps", "steps"),
        ("decay", "lr_decay"),
    ],
)
def test_a_slip_gets_a_suggestion(typed, meant):
    assert nearest(typed, KEYS) == f" Did you mean {meant}?"


@pytest.mark.parametrize("typed", ["nu", "colour", "scheduler", "dropout", "metrics", "beta", "split", "model", ""])
def test_another_word_gets_none(typed):
    assert nearest(typed, KEYS) == ""


def test_a_shared_table_does_not_make_keys_close():
    assert nearest("privacy_mode", ["privacy_noise", "privacy_delta"]) == ""


def test_every_swap_and_every_doubled_letter_in_a_key_is_traced_back():
    keys = keys_of(LocalTraining)
    for key in keys:
        for i in range(len(key) - 1):
            for typed in (key[:i] + key[i + 1] + key[i] + key[i + 2 :], key[: i + 1] + key[i:]):
                assert nearest(typed, keys) == f" Did you mean {key}?"
