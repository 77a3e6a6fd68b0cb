"""Nothing that a site sends has a term for a group, or a group's rows with one label, that rests on too few rows."""

import numpy as np
import pytest
from transports.sites.in_process import Sites
from transports.sites.site_files import QUICK

from fedkeel.errors import SiteError
from fedkeel.transports.sites.wire import tensors_of

pytestmark = pytest.mark.slow

ROWS = 60
WORST = {"name": "worst", "over": "group"}


def north_with(folder, cells, game, min_rows=10, **changes):
    """`cells` counts north's negative and positive rows in group 0, then in group 1. South has 15 of each.

    Each row has an input of its own, so an update's non-zero columns are the rows behind it.
    """
    cell = np.concatenate([np.repeat(range(4), cells), np.arange(ROWS) % 4])
    rows = {"x": np.tile(np.eye(ROWS), (2, 1)), "y": cell % 2, "group": cell // 2}
    np.savez(folder / "own.npz", **rows, client=np.repeat(["north", "south"], ROWS))
    data = {"name": "arrays", "path": str(folder / "own.npz"), "test_fraction": 0.0}
    experiment = QUICK | {"data": data, "game": game, "algorithm": {"name": "extragradient"}} | changes
    return Sites(experiment, folder / "sites", min_rows=min_rows)


def sent(sites, topic):
    return next(tensors_of(answer) for site, asked, answer in sites.heard if (site, asked.topic) == ("north", topic))


@pytest.mark.parametrize(
    ("cells", "game"),
    [
        ([30, 29, 0, 1], WORST),
        ([26, 25, 5, 4], WORST),
        ([30, 5, 21, 4], {"name": "worst", "over": "class"}),
        ([15, 15, 29, 1], {"name": "fair"}),
        ([15, 15, 9, 21], {"name": "fair", "equal": "false_positive"}),
        ([15, 15, 1, 29], {"name": "fair", "equal": ["error", "false_negative"]}),
    ],
)
def test_a_game_with_a_term_for_few_rows_is_refused(cells, game, tmp_path):
    sites = north_with(tmp_path, cells, game)
    with pytest.raises(SiteError, match=r"(?s)1 of 2 sites answered \(ready\).*north: the game has a term .* Merge"):
        sites.run()


@pytest.mark.parametrize(
    ("cells", "game", "has_sums"),
    [
        ([20, 20, 10, 10], {"name": "fair"}, True),
        ([30, 30, 0, 0], WORST, True),
        ([25, 25, 5, 5], WORST, False),
        ([15, 15, 1, 29], {"name": "fair"}, False),
        ([15, 15, 29, 1], {"name": "fair", "equal": "error"}, False),
    ],
)
def test_sums_by_group_need_enough_rows_of_each_label(cells, game, has_sums, tmp_path):
    (sites := north_with(tmp_path, cells, game)).run()
    scores = sent(sites, "score")
    assert "operator/value" in scores and any(" by group/" in name for name in scores) == has_sums


def test_sums_by_client_are_not_split_by_label(tmp_path):
    (sites := north_with(tmp_path, [30, 0, 29, 1], {"name": "worst"})).run()
    by_client = {name for name in sent(sites, "score") if " by client/" in name}
    assert by_client == {"train by client/loss", "train by client/error"}


@pytest.mark.parametrize(("small", "is_zero"), [(9, True), (10, False)])
def test_under_privacy_a_small_group_gives_a_zero_update_and_no_refusal(small, is_zero, tmp_path):
    sites = north_with(tmp_path, [25, 35 - small, 0, small], WORST, privacy={"noise": 1.0})
    assert sites.run().status == "finished" and sent(sites, "train")["upload/dz/values"].any() != is_zero


@pytest.mark.parametrize(("algorithm", "upload"), [("fedavg", "dx"), ("extragradient", "dz")])
@pytest.mark.parametrize("seed", range(2))
def test_an_update_is_held_to_each_groups_rows_in_its_own_batches(algorithm, upload, seed, tmp_path):
    def run(min_rows):
        changes = {"seed": seed, "algorithm": {"name": algorithm}, "clients": {"exclude": ["south"]}}
        sites = north_with(tmp_path, [20, 20, 10, 10], WORST, min_rows, local={"steps": 1, "batch_size": 24}, **changes)
        sites.run()
        return sent(sites, "train")[f"upload/{upload}/values"].flatten()[:ROWS] != 0

    behind = run(1)
    assert behind.sum() == 24
    with pytest.raises(SiteError, match="north: its update would come from fewer rows"):
        run(int(behind[40:].sum()) + 1)
