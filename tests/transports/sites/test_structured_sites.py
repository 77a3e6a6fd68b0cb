"""Batches of any shape across sites, where the coordinator builds the model on a batch that it makes up."""

from pathlib import Path

import numpy as np
import pytest
import torch
from structured import CASES, loaders
from torch.utils.data import DataLoader
from transports.sites.in_process import Sites, assert_same_history, assert_same_models, simulated

import fedkeel
from fedkeel.data.agreement import Agreement, RowForm
from fedkeel.data.batch_forms import batch_forms
from fedkeel.data.federation import hold_out
from fedkeel.data.python import from_clients

FILE = Path(__file__).parents[2] / "structured.py"
LOSSES = {"TwoTasks": "several_losses", "Tagger": "token_loss", "TimeFirstTagger": "token_loss"}


def experiment(name, **changes):
    loss = {"loss": f"{FILE}:{LOSSES[name]}"} if name in LOSSES else {}
    return {
        "rounds": 1,
        "dtype": "float64",
        "data": {"name": f"{FILE}:loaders", "args": {"name": name, "sizes": [22, 15]}},
        "model": {"name": f"{FILE}:build", "args": {"name": name}, **loss},
        "local": {"batch_size": 4},
    } | changes


@pytest.mark.parametrize(
    "name",
    [pytest.param(case.__name__, marks=() if case.__name__ == "NextWord" else pytest.mark.slow) for case in CASES],
)
def test_they_give_what_the_simulation_gives(name, tmp_path):
    ours, theirs = Sites(experiment(name), tmp_path).run(), simulated(experiment(name))
    assert_same_models(ours, theirs)
    assert ("test_perplexity" in ours.final) == (name == "NextWord")
    # Its loss is a root over all the test rows, which sites cannot add up.
    if name != "TwoTasks":
        assert_same_history(ours, theirs)


@pytest.mark.slow
def test_a_private_run_across_sites_reports_perplexity(tmp_path):
    private = experiment("NextWord", privacy={"clip": 1.0, "noise": 0.01, "delta": 1e-3})
    assert Sites(private, tmp_path).run().final["test_perplexity"] > 1


def _forms(client):
    return batch_forms(hold_out(from_clients([client], None), 0, 0, 0).train, 10)


def test_a_site_tells_no_values_but_those_that_follow_from_shapes():
    (tokens, lengths), labels = (
        part.parts or part for part in _forms(loaders("WithLengths")["site0"]).batches[1].parts
    )
    assert [length.values for length in lengths.parts] == [tokens.shape[:1]] * 2
    assert tokens.values is labels.values is None
    flags = np.arange(30) % 2
    told = _forms(({"rare": flags * 0, "age": flags * 2}, flags)).model_dump_json()
    assert '"values":[' not in told


def test_an_object_that_cannot_be_made_up_is_named():
    with pytest.raises(fedkeel.Error, match="A batch holds a range"):
        _forms(DataLoader(range(20), collate_fn=lambda rows: (range(3), torch.tensor(rows))))


def test_the_agreement_on_plain_rows_is_written_as_it_was_released():
    agreement = Agreement(form=RowForm(x_shape=[2], y_shape=[]))
    assert "structured" not in agreement.model_dump_json() + str(agreement)
