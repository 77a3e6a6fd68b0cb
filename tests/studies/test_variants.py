import copy

import pytest

import fedkeel
from fedkeel.config import catalogue
from fedkeel.config.parse import parse
from fedkeel.config.tables import read_tables, with_values
from fedkeel.runs.opening import open_run
from fedkeel.studies.variants import vary

BASE = {"rounds": 2, "data": {"name": "synthetic", "clients": 4}}
BUSY = BASE | {
    "algorithm": {"name": "fedadam"},
    "server": {"lr": 0.02, "beta2": 0.9, "warmup": 1},
    "local": {"momentum": 0.5, "epochs": 2, "lr": 0.01},
    "updates": {"clip": 1.0},
}


def runnable(tables):
    """Unlike `parse`, it also refuses what depends on the clients or the model."""
    with open_run(tables, None, False) as run:
        return run.experiment


def test_values_are_set_and_removed_in_a_copy():
    tables = read_tables(BUSY)
    before = copy.deepcopy(tables.values)
    changed = with_values(tables, {"local.steps": 3, "updates": None, "early_stopping.patience": None}).values
    assert changed["local"] == {"momentum": 0.5, "lr": 0.01, "steps": 3}
    assert "updates" not in changed and "early_stopping" not in changed
    assert tables.values == before


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("fedadam", set()),
        ("fedyogi", set()),
        ("fedavg", {"server.lr", "server.beta2"}),
        ("scaffold", {"server.lr", "server.beta2"}),
        ("extragradient", {"server.lr", "server.beta2", "local.momentum"}),
        ("feddyn", {"server.lr", "server.beta2", "server.warmup", "updates.clip"}),
    ],
)
def test_switching_drops_what_no_longer_applies(name, dropped):
    variant = vary(read_tables(BUSY), {"algorithm.name": name})
    assert set(variant.dropped) == dropped
    assert (variant.experiment.algorithm_name, variant.experiment.local.lr) == (name, 0.01)


def test_a_rate_chosen_for_one_kind_of_server_is_not_carried_to_another():
    tables = read_tables(BASE | {"server": {"lr": 2.0}})
    assert vary(tables, {"algorithm.name": "scaffold"}).experiment.algorithm.lr == 2.0
    assert vary(tables, {"algorithm.name": "fedadam"}).experiment.algorithm.lr == fedkeel.FedAdam().lr
    assert vary(tables, {"algorithm.name": "fedadam", "server.lr": 0.5}).experiment.algorithm.lr == 0.5


@pytest.mark.slow
def test_every_algorithm_can_be_switched_to_and_from_in_a_filled_in_experiment():
    fresh = {name: parse(read_tables(BASE | {"algorithm": {"name": name}})).table() for name in catalogue.algorithms()}
    # These have the defaults that follow from the algorithm: a weighting, an aggregator, validation rows.
    hubs = "scaffold", "lippax_adaptive", "lightyear"
    for old, new in [pair for hub in hubs for name in fresh for pair in ((hub, name), (name, hub))]:
        variant = vary(read_tables(fresh[old]), {"algorithm.name": new})
        # Rows that were held out stay so, and the scores of the two can then be compared.
        held = max(fresh[name]["data"]["validation_fraction"] for name in (old, new))
        assert variant.experiment.table() == fresh[new] | {"data": fresh[new]["data"] | {"validation_fraction": held}}


def test_a_whole_table_goes_with_its_name_but_privacy_is_never_given_up():
    defended = read_tables(
        BASE | {"aggregator": {"name": "krum", "faulty": 1}, "attack": {"name": "nan", "clients": 1}}
    )
    for name in ("scaffold", "gossip", "local"):
        variant = vary(defended, {"algorithm.name": name})
        assert list(variant.dropped) == ["aggregator"] and variant.experiment.attack is not None
    with pytest.raises(fedkeel.Error, match="privacy cannot be used with scaffold"):
        vary(read_tables(BASE | {"privacy": {"epsilon": 1.0}}), {"algorithm.name": "scaffold"})


def test_what_only_the_data_can_show_is_dropped_by_the_full_check():
    tables = read_tables(BASE | {"clients": {"per_round": 2}})
    assert set(vary(tables, {"algorithm.name": "fedsub"}, runnable).dropped) == {"clients.per_round"}
    with pytest.raises(fedkeel.Error, match="only 4 clients"):
        vary(read_tables(BASE | {"clients": {"per_round": 5}}), {"algorithm.name": "scaffold"}, runnable)


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (BASE | {"local": {"lrr": 1}}, {"algorithm.name": "scaffold"}, "local.lrr"),
        (BASE, {"algorithm.name": "fedsub", "local.momentum": 0.9}, "local.momentum cannot be used"),
        (BASE, {"algorithm.name": "scafold"}, "Did you mean scaffold"),
        (BASE, {"aggregator.name": "men"}, "Did you mean mean"),
    ],
)
def test_mistakes_are_refused_rather_than_dropped(values, settings, message):
    with pytest.raises(fedkeel.Error, match=message):
        vary(read_tables(values), settings)
