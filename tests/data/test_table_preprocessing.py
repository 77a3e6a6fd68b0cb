"""Preprocessing comes from the clients' summaries of training rows, and equals what pooling those would give."""

import numpy as np
import pytest
import torch
from data.samples import HEADER, as_text, load, patients, table, tensors, train, write
from hypothesis import given
from hypothesis import strategies as st
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler

import fedkeel
from fedkeel.data.summary import Summary, combine
from fedkeel.data.tables import encoding


@given(st.lists(st.lists(st.floats(-1e3, 1e3) | st.just(np.nan), max_size=20), min_size=1, max_size=6))
def test_summaries_add_up_to_the_pooled_moments(sites):
    # The offset would ruin a sum of raw squares.
    sites = [np.array([0.0, *site]) + 1e9 for site in sites]
    total, pooled = combine(Summary.of(site) for site in sites), np.concatenate(sites)
    assert (total.rows, total.missing) == (len(pooled), np.isnan(pooled).sum())
    assert total.mean == pytest.approx(np.nanmean(pooled), rel=1e-14)
    assert total.deviation == pytest.approx(np.nanstd(pooled), rel=1e-6, abs=1e-5)


@pytest.fixture
def sites(tmp_path):
    rows = {name: patients(40 + 10 * i, i) for i, name in enumerate(["north", "site2", "site10"])}
    for name, own in rows.items():
        write(tmp_path / "sites [new]" / f"{name}.csv", as_text(own))
    return tmp_path / "sites [new]" / "*.csv", [row for own in rows.values() for row in own]


def test_inputs_match_scikit_learn_fitted_on_the_training_rows(sites):
    pattern, rows = sites
    loaded = load(table(pattern, validation_fraction=0.1))
    assert loaded.federation.ids == ["north", "site2", "site10"]
    training = loaded.federation.train.rows
    raw = np.array([[row[0], row[2], row[5].toordinal(), row[4], row[1]] for row in rows], float)
    scaled = StandardScaler().fit(raw[training]).transform(raw)
    expected = SimpleImputer(add_indicator=True).fit(scaled[training]).transform(scaled)
    x, y = tensors(loaded)
    np.testing.assert_allclose(x[:, :6], expected, atol=1e-5)
    towns = [*loaded.federation.preprocessing.features[4].levels, None]
    np.testing.assert_array_equal(x[:, 6:], [[(row[3] and row[3].lower()) == town for town in towns] for row in rows])
    assert y.tolist() == [row[6] == "yes" for row in rows]


def test_held_out_rows_leave_no_trace_in_the_preprocessing(tmp_path):
    rows, path = patients(), tmp_path / "a.csv"
    before = load(table(write(path, as_text(rows)), validation_fraction=0.1)).federation
    for row in (*before.test.rows, *before.validation.rows):
        rows[row][:4] = [None, 1e6, -5.0, "Atlantis"]
    after = load(table(write(path, as_text(rows)), validation_fraction=0.1)).federation
    assert after.preprocessing == before.preprocessing


def test_a_client_column_gives_what_a_file_for_each_does(sites, tmp_path):
    pattern, rows = sites
    names = ["north"] * 39 + ["NORTH "] + ["site2"] * 50 + ["site10"] * 60
    path = write(tmp_path / "all.csv", as_text([[*r, n] for r, n in zip(rows, names, strict=True)], [*HEADER, "Site"]))
    by_column, by_file = load(table(path, client="site")), load(table(pattern))
    assert by_column.federation.ids == by_file.federation.ids
    np.testing.assert_array_equal(tensors(by_column)[0], tensors(by_file)[0])
    reshuffled = load(table(path, client="site"), partition={"name": "iid"})
    assert len(reshuffled.federation.ids) == 10 and "deals the rows out afresh" in reshuffled.remarks.notes[0]
    write(path, path.read_text("utf-8").replace("NORTH ", ""))
    with pytest.raises(fedkeel.Error, match=r"row 41.*names no client"):
        load(table(path, client="site"))


def test_test_files_belong_to_the_site_of_their_name_or_to_all(sites, tmp_path):
    write(tmp_path / "test" / "site2.csv", as_text(patients(7)))
    own = load(table(sites[0], test_path=str(tmp_path / "test"))).federation
    assert own.test.counts.tolist() == [0, 7, 0] and len(own.train.rows) == 150
    write(tmp_path / "test" / "elsewhere.csv", as_text(patients(5)))
    shared = load(table(sites[0], test_path=str(tmp_path / "test"))).federation
    assert shared.test.shared and len(shared.test.rows) == 12


def test_codes_and_truth_values_agree_across_sites(tmp_path):
    write(tmp_path / "a.csv", "code,flag,sick\n" + "1.0,TRUE,yes\n2.0,FALSE,no\n" * 3)
    write(tmp_path / "b.csv", "code;flag;sick\n" + "1;1;true\n2,0;0;false\n" * 2)
    x, y = tensors(load(table(tmp_path, categorical=["code"], test_fraction=0.0)))
    assert x.tolist() == [[1, 1, 0], [-1, 0, 1]] * 5 and y.tolist() == [1, 0] * 5


def test_labels_can_be_merged_and_kept_apart(tmp_path):
    path = write(tmp_path / "a.csv", "x,sick\n1,0\n2,1.0\n3,2\n4,a\n5,A\n")
    groups = {"none": [0], "some": [1, 2], "small": ["a"], "capital": ["A"]}
    loaded = load(table(path, labels=groups, test_fraction=0.0))
    assert loaded.federation.preprocessing.labels == list(groups) and tensors(loaded)[1].tolist() == [0, 1, 1, 2, 3]
    with pytest.raises(fedkeel.Error, match=r'row 4: column "sick" has "2", which data\.labels does not list'):
        load(table(path, labels=groups | {"some": [1]}))


def test_compact_rows_equal_spread_out_ones(sites, monkeypatch):
    spread = train(table(sites[0]), rounds=2)
    monkeypatch.setattr(encoding, "_MOST_NUMBERS_SPREAD_OUT", 0)
    torch.testing.assert_close(train(table(sites[0]), rounds=2).weights, spread.weights)


def test_regression_is_scored_and_predicted_in_the_users_units(tmp_path):
    x = np.random.default_rng(0).uniform(0, 10, 100).round(2)
    price = 5e5 + 2e4 * x + np.random.default_rng(1).normal(0, 1000, 100).round()
    path = write(tmp_path / "a.csv", as_text(zip(x, price, strict=True), ["x", "price"]))
    result, tested = (
        train(table(path, "price"), model={"name": "linear"}),
        load(table(path, "price")).federation.test.rows,
    )
    errors = result.predict(path)["prediction"].to_numpy() - price
    assert result.final["test_rmse"] == pytest.approx(np.sqrt(np.mean(errors[tested] ** 2)), rel=1e-3)
    assert result.final["test_rmse"] < 1500
    with pytest.raises(fedkeel.Error, match="cross_entropy loss is for classes"):
        train(table(path, "price"), model={"loss": "cross_entropy"})


def test_resuming_equals_never_stopping_and_notices_other_data(sites, tmp_path):
    data, tables = table(sites[0]), {"horizon": 4, "algorithm": {"name": "scaffold"}}
    train(data, tmp_path / "run", 2, **tables)
    resumed = train(data, tmp_path / "run", 4, resume=True, **tables)
    torch.testing.assert_close(resumed.weights, train(data, rounds=4, **tables).weights, rtol=0, atol=0)
    assert fedkeel.run(tmp_path / "run" / "experiment.toml").final == resumed.final
    for file in sites[0].parent.iterdir():
        write(file, file.read_text("utf-8").replace("Zürich", "Basel"))
    with pytest.raises(fedkeel.Error, match="the data has changed"):
        train(data, tmp_path / "run", 5, resume=True, **tables)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sheet": "one"}, "data.sheet would be ignored"),
        ({"drop": ["sick"]}, "A column has one use"),
        ({"encoding": "klingon"}, "data.encoding cannot be"),
        ({"task": "regression"}, 'holds numbers, but has "'),
    ],
)
def test_keys_that_cannot_apply_are_refused(keys, message, sites):
    with pytest.raises(fedkeel.Error, match=message):
        load(table(sites[0], **keys))


def test_partitions_by_a_column(sites):
    pattern, rows = sites
    by_town = load(table(pattern, test_fraction=0.0), partition={"name": "column", "column": "Town"}).federation
    assert by_town.ids == ["Genève", "New York", "Zürich", "(missing)"]
    assert {rows[row][3] for row in by_town.train.of(2)} == {"Zürich"}
    ranges = {"name": "column", "column": "age", "clients": 3}
    by_age = load(table(pattern, test_fraction=0.0), partition=ranges).federation
    ages = [[rows[row][0] for row in by_age.train.of(client)] for client in range(3)]
    assert by_age.ids == [f"{min(own)} to {max(own)}" for own in ages]
    assert max(ages[0]) < min(ages[1]) and max(ages[1]) < min(ages[2]) and all(45 <= len(own) <= 55 for own in ages)
    skewed = load(table(pattern), partition={"name": "features", "clients": 5}).federation
    assert skewed.train.counts.tolist() == [24] * 5
