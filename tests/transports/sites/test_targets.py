"""Rows without a target do not make up a site's `min_rows`."""

import numpy as np
import pytest
import torch
from transports.sites.in_process import Sites, assert_as_simulated
from transports.sites.site_files import QUICK, tables
from transports.sites.test_min_rows import arrays, told, with_image

from fedkeel.errors import SiteError
from fedkeel.transports.sites.wire import tensors_of

ROWS = 60
CODE = """
import torch
from torch import nn
from torch.nn.functional import cross_entropy

plain = nn.CrossEntropyLoss()
def skips_two(outputs, y):
    return cross_entropy(outputs, y, ignore_index=2)
def summed(outputs, y):
    return cross_entropy(outputs, y, reduction="sum")
def masked(outputs, y):
    return (outputs[:, 0] - y.nan_to_num()).mul(~y.isnan()).square().mean()
def unsupervised(outputs, y):
    return outputs.square().mean()
def classifier():
    return nn.Linear(ROWS, 3, bias=False)
def tagger():
    return nn.Sequential(nn.Linear(ROWS, 3 * 12), nn.Unflatten(1, (3, 12)))
""".replace("ROWS", str(ROWS))


def labels(kept, rest=-100, positions=()):
    y = np.full((ROWS, *positions), rest)
    y[:kept] = (np.arange(kept) % 2).reshape(-1, *[1] * len(positions))
    return y


def site(folder, y, loss="plain", min_rows=10, more=(), **changes):
    """Two sites alike. Each row has an input of its own, so an update's non-zero columns are the rows behind it."""
    (folder / "own.py").write_text(CODE)
    rows = {"x": np.eye(ROWS), "y": y, **dict(more)}
    rows = {key: np.concatenate([values, values]) for key, values in rows.items()}
    owners = ("client", "client_test") if "x_test" in more else ("client",)
    np.savez(folder / "own.npz", **rows, **dict.fromkeys(owners, np.repeat(["north", "south"], ROWS)))
    model = {"name": f"{folder}/own.py:{'classifier' if y.ndim == 1 else 'tagger'}"}
    model |= {"loss": f"{folder}/own.py:{loss}"} if loss else {}
    data = {"name": "arrays", "path": str(folder / "own.npz")} | ({} if "x_test" in more else {"test_fraction": 0.0})
    return Sites(QUICK | {"data": data, "model": model} | changes, folder / "sites", min_rows=min_rows)


def sent(sites):
    return [tensors for _, _, answer in sites.heard if (tensors := tensors_of(answer))]


def rows_behind(sites):
    return int(sent(sites)[0]["upload/dx/values"].reshape(3, ROWS).any(0).sum())


@pytest.mark.parametrize(
    ("y", "loss"),
    [
        (labels(1), "plain"),
        (labels(9), "plain"),
        (labels(9, 2), "skips_two"),
        (labels(9, np.nan), "masked"),
        (labels(2, positions=[12]), None),
        (labels(2, 2, positions=[12]), "skips_two"),
    ],
)
def test_a_site_with_too_few_training_targets_sends_nothing(y, loss, tmp_path, caplog):
    sites = site(tmp_path, y, loss)
    with pytest.raises(SiteError, match="north: it has fewer training rows"):
        sites.run()
    assert not sent(sites) and "with a target, and its min_rows is 10" in caplog.text


def test_exactly_min_rows_targets_are_enough_but_not_for_the_loss_on_a_sample(tmp_path):
    sites = site(tmp_path, labels(10), "summed")
    sites.run()
    assert rows_behind(sites) == 10 and told(sites, "north", "ready")["loss"] is None


def test_rows_count_as_they_are_where_none_has_a_target(tmp_path):
    sites = site(tmp_path, labels(0, np.nan), "unsupervised")
    sites.run()
    assert rows_behind(sites) == ROWS


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("clients", [{}, {"groups": [{"ids": ["north"], "gradient_noise": 0.0}]}])
def test_an_update_is_held_to_the_targets_in_its_own_batches(seed, clients, tmp_path):
    def run(min_rows):
        changes = {"seed": seed, "local": {"steps": 2, "batch_size": 12}, "clients": clients | {"exclude": ["south"]}}
        (sites := site(tmp_path, labels(30), "summed", min_rows, **changes)).run()
        return rows_behind(sites)

    behind = run(1)
    assert run(behind) == behind < 24
    with pytest.raises(SiteError, match="north: its update would come from fewer rows"):
        run(behind + 1)


@pytest.mark.parametrize(("kept", "behind"), [(9, 0), (10, 10)])
def test_under_privacy_too_few_targets_give_a_zero_update_and_no_refusal(kept, behind, tmp_path):
    sites = site(tmp_path, labels(kept), "summed", privacy={"noise": 1.0})
    assert sites.run().status == "finished" and rows_behind(sites) == behind


@pytest.mark.parametrize(("kept", "spoilt"), [(1, 0), (10, 9)])
def test_a_sequences_labelled_positions_count_as_one_held_out_row(kept, spoilt, tmp_path):
    x = np.eye(ROWS)
    x[:spoilt] = np.nan
    tested = {"x_test": x, "y_test": labels(kept, positions=[12])}
    sites = site(tmp_path, labels(ROWS, positions=[12]), None, more=tested)
    with pytest.raises(SiteError, match="north: it has fewer test or validation rows"):
        sites.run()
    assert not any("test/loss" in tensors for tensors in sent(sites))


@pytest.mark.parametrize(("kept", "is_sent"), [(31, False), (40, True)])
def test_sums_by_group_need_enough_targets_in_each(kept, is_sent, tmp_path):
    group = np.repeat(["f", "m"], 30)
    more = {"x_test": np.eye(ROWS), "y_test": labels(kept, positions=[12]), "group": group, "group_test": group}
    (sites := site(tmp_path, labels(ROWS, positions=[12]), None, more=more)).run()
    assert ("test by group/loss" in sent(sites)[-1]) == is_sent
    assert torch.equal(sent(sites)[-1]["test/labelled"], torch.tensor([12.0 * kept], dtype=torch.float64))


def test_a_tables_rows_without_a_target_are_not_summarised(tmp_path):
    experiment = tables(tmp_path, lambda site, row: ["no", "yes"][row % 2] * (row < 9), rows=ROWS, test_fraction=0.0)
    with pytest.raises(SiteError, match=r"(?s)\(survey\).*fewer training rows"):
        Sites(experiment, tmp_path, min_rows=10).run()


@pytest.mark.parametrize(
    ("annotated", "complaint"),
    [
        ({"train": 2, "test": 3}, "it has fewer training rows"),
        ({"train": 3, "test": 2}, "it has fewer test or validation rows"),
        ({"train": 3, "test": 3}, None),
    ],
)
def test_the_annotated_tiles_of_one_image_count_once(annotated, complaint, tmp_path):
    stripes = np.arange(64).reshape(8, 8) % 2
    for split, count in annotated.items():
        for number in range(4):
            with_image(tmp_path / split, f"north/images/{number}.png", 90 * stripes + number)
            with_image(tmp_path / split, f"north/masks/{number}.png", stripes if number < count else 0 * stripes + 255)
            with_image(tmp_path / split, f"south/images/{number}.png", 90 * stripes + number)
            with_image(tmp_path / split, f"south/masks/{number}.png", stripes + 255 * np.eye(8) * (1 - stripes))
    (tmp_path / "own.py").write_text(f"{CODE}\ndef net():\n    return nn.Conv2d(1, 3, 1)\n")
    data = {"name": "images", "path": str(tmp_path / "train"), "test_path": str(tmp_path / "test"), "channels": 1}
    data |= {"tile": 4, "labels": {"a": [0], "b": [1], "void": [255]}}
    model = {"name": f"{tmp_path}/own.py:net", "loss": f"{tmp_path}/own.py:skips_two"}
    sites = Sites(QUICK | {"data": data, "model": model}, tmp_path / "sites", min_rows=3)
    if complaint is None:
        assert sites.run().status == "finished"
        return
    with pytest.raises(SiteError, match=f"north: {complaint}"):
        sites.run()
    assert not sent(sites)


@pytest.mark.parametrize("changes", [{}, {"privacy": {"noise": 1.0}, "local": {"batch_size": 1}}])
def test_an_ignored_label_may_be_far_above_the_models_classes(changes, tmp_path):
    code = "from torch import nn\nloss = nn.CrossEntropyLoss(ignore_index=255)\ndef net(): return nn.LazyLinear(3)\n"
    (tmp_path / "own.py").write_text(code)
    model = {"name": f"{tmp_path}/own.py:net", "loss": f"{tmp_path}/own.py:loss"}
    experiment = arrays(tmp_path, y=lambda rows: np.where(np.arange(2 * ROWS) % 5, rows["y"], 255)) | {"model": model}
    if changes:
        assert Sites(experiment | changes, tmp_path).run().status == "finished"
    else:
        assert_as_simulated(experiment, tmp_path)
