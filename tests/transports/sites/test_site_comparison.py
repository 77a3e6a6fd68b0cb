"""`fedkeel data` across sites, beside what it finds with all their files."""

import json
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from transports.sites.in_process import Sites, small
from transports.sites.site_files import images

import fedkeel
from fedkeel.cli.data import show_data
from fedkeel.config.tables import read_tables
from fedkeel.errors import SiteError
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.wire import header_of


def hospitals(folder, odd=lambda row, number: row, **data):
    """Three sites of 150 rows. `odd` changes those of the one called west."""
    rng = np.random.default_rng(0)
    for site in ("east", "north", "west"):
        rows = [
            {
                "height": round(rng.normal(170, 9), 2),
                "age": int(rng.integers(30, 70)),
                "pain": int(rng.integers(1, 4)),
                "smokes": rng.choice(["yes", "no"]),
                "ward": rng.choice(["A", "B"]),
                "y": rng.choice(["ill", "well", "dead"]),
            }
            for _ in range(150)
        ]
        rows = [odd(row, number) for number, row in enumerate(rows)] if site == "west" else rows
        lines = [rows[0], *(row.values() for row in rows)]
        (folder / f"{site}.csv").write_text("\n".join(",".join(map(str, line)) for line in lines))
    return {"rounds": 1, "data": {"name": "table", "path": str(folder / "*.csv"), "target": "y"} | data}


def reached(sites):
    return mock.patch("fedkeel.deployment.reach.flower_channel", lambda settings: nullcontext(sites))


def across(experiment, folder, **limits):
    with reached(sites := Sites(experiment, folder, **{"min_rows": 10} | limits)):
        return fedkeel.describe(sites.tables()), sites


def kinds(found):
    return {(each["kind"], each["client"], each["column"]) for each in found["warnings"] if each["client"]}


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        (lambda row, number: row, set()),
        (lambda row, number: row | {"smokes": int(row["smokes"] == "yes")}, set()),
        (lambda row, number: row | {"height": row["height"] / 100}, {("scale", "west", "height")}),
        (lambda row, number: row | {"age": ""}, {("missing", "west", "age")}),
        (lambda row, number: row | {"age": 0}, {("constant", "west", "age")}),
        (lambda row, number: row | {"pain": row["pain"] - 1}, {("coding", "west", "pain")}),
        (lambda row, number: row | {"ward": row["ward"].replace("B", "C")}, {("coding", "west", "ward")}),
        (lambda row, number: row | {"y": row["y"].replace("dead", "ill")}, {("labels", "west", None)}),
    ],
)
def test_summaries_show_what_the_rows_show(odd, expected, tmp_path):
    experiment = hospitals(tmp_path, odd)
    found, pooled = across(experiment, tmp_path)[0], fedkeel.describe(experiment)
    assert expected <= kinds(found) <= kinds(pooled) and bool(found["warnings"]) == bool(expected)
    assert found["columns"] == pooled["columns"] and found["not_checked"]
    for ours, theirs in zip(found["clients"], pooled["clients"], strict=True):
        assert (ours["train_rows"], ours["labels"]) == (theirs["train_rows"], theirs["labels"])


def test_a_missing_column_and_a_missing_code_are_listed_and_a_rare_value_is_not(tmp_path, capsys):
    def odd(row, number):
        changed = {"age": -999 if number % 6 == 0 else row["age"], "ward": "Ann" if number < 3 else row["ward"]}
        return {name: value for name, value in (row | changed).items() if name != "height"}

    sites = Sites(hospitals(tmp_path), tmp_path, min_rows=10)
    hospitals(tmp_path, odd)
    with reached(sites):
        show_data(read_tables(sites.tables()), as_json=False)
    shown = capsys.readouterr().out
    assert 'west: there is no column "height"' in shown and 'west: "age" is -999' in shown
    assert "No run can begin" in shown and '"ward"' in shown.partition("Not checked")[2]
    assert not any(b"Ann" in answer for _, _, answer in sites.heard)


def test_only_the_classes_of_listed_labels_are_told(tmp_path):
    experiment = hospitals(tmp_path, labels={"good": ["well"], "bad": ["ill", "dead"]})
    found, sites = across(experiment, tmp_path)
    assert found["clients"][0]["labels"] == fedkeel.describe(experiment)["clients"][0]["labels"]
    assert not any(b"dead" in answer for _, _, answer in sites.heard)


def test_policy_and_privacy_apply(tmp_path):
    with pytest.raises(SiteError, match="require_secure"):
        across(hospitals(tmp_path), tmp_path, require_secure=True)
    found, sites = across(hospitals(tmp_path) | {"privacy": {"epsilon": 1.0, "public_summaries": True}}, tmp_path)
    assert "The codes in columns of numbers" in " ".join(found["not_checked"])
    assert not any("pain" in request.body for _, request, _ in sites.heard)


def test_images_and_arrays_say_what_they_cannot_show(tmp_path):
    found, _ = across(images(tmp_path, masked=False), tmp_path, min_rows=1)
    assert found["clients"][0]["labels"] == {"class 2": 6}
    found, sites = across(small(tmp_path), tmp_path, min_rows=1)
    assert found["input_shape"] == [6] and "only their rows' form" in found["not_checked"][0]
    with reached(sites):
        show_data(read_tables(sites.tables()), as_json=False)


def test_a_private_site_itself_counts_no_more_than_set_up_needs(tmp_path):
    experiment = hospitals(tmp_path, labels={"good": ["well"], "bad": ["ill", "dead"]})
    _, sites = across(experiment | {"privacy": {"unit": "row", "epsilon": 1.0, "public_summaries": True}}, tmp_path)
    request = sites.heard[-1][1]

    def refusal(levels, labels):
        body = json.dumps({"levels": levels, "labels": labels})
        return header_of(Answer, sites.ask("west", request.model_copy(update={"body": body}), {})).refusal

    assert refusal(["ward", "smokes"], False) is None
    assert refusal(["ward", "pain"], False) == refusal([], True) == "private counts"


def test_what_sites_withhold_is_unknown_and_not_nothing(tmp_path, capsys):
    labels = {"good": ["well"], "bad": ["ill", "dead"]}
    experiment = hospitals(tmp_path, lambda row, number: row | {"age": ""}, labels=labels)
    found, sites = across(experiment | {"privacy": {"unit": "row", "epsilon": 1.0}}, tmp_path)
    assert {(each["missing"], each["labels"], each["train_rows"]) for each in found["clients"]} == {(None, None, None)}
    with reached(sites):
        show_data(read_tables(sites.tables()), as_json=False)
    shown, _, unchecked = capsys.readouterr().out.partition("Not checked")
    assert shown.count("unknown") == 3 and "Nothing looks wrong" not in shown and "missing values" in unchecked
