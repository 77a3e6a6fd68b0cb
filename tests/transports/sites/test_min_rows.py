"""A site refuses to speak for fewer rows than its `min_rows`, and leaves out the values that fewer have."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from transports.sites.in_process import Sites, assert_same_history, assert_same_models, quietly, simulated, small
from transports.sites.site_files import QUICK, images, tables

import fedkeel
from fedkeel.config.tables import read_tables
from fedkeel.deployment.comparison import rows_as_agreed, simulate
from fedkeel.errors import SiteError
from fedkeel.storage.folder import RunFolder
from fedkeel.transports.sites.limits import Limits
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.wire import header_of, tensors_of
from support import blobs

ROWS = 60


def guarded(experiment, folder):
    """Sites with the default limits."""
    return Sites(experiment, folder, min_rows=Limits().min_rows)


def said(sites):
    return b"".join(answer for _, _, answer in sites.heard)


def told(sites, site, topic):
    bodies = [
        header_of(Answer, answer).body for who, asked, answer in sites.heard if (who, asked.topic) == (site, topic)
    ]
    return json.loads(bodies[0])


def arrays(folder, sizes=(ROWS, ROWS), **changes):
    x, y = (np.concatenate(part) for part in zip(*blobs(sizes), strict=True))
    rows = {"x": x, "y": y, "client": np.repeat(["north", "south"], sizes)}
    np.savez(folder / "own.npz", **rows | {key: change(rows) for key, change in changes.items()})
    return QUICK | {"data": {"name": "arrays", "path": str(folder / "own.npz")}}


def large_tables(folder, *arguments, **keys):
    """Every row is trained on, so that which rows are summarised is plain."""
    return tables(folder, *arguments, rows=ROWS, test_fraction=0.0, **keys)


@pytest.mark.parametrize(
    ("size", "fractions", "complaint"),
    [
        (9, {"test_fraction": 0.0}, "fewer training rows"),
        (ROWS, {"test_fraction": 0.999}, "fewer training rows"),
        (47, {}, "fewer test or validation rows"),
        (ROWS, {"validation_fraction": 0.15}, "fewer test or validation rows"),
    ],
)
@pytest.mark.parametrize("kind", ["arrays", "tables"])
def test_a_site_with_too_few_rows_in_a_split_says_nothing_of_them(kind, size, fractions, complaint, tmp_path):
    experiment = arrays(tmp_path, (size, size)) if kind == "arrays" else tables(tmp_path, rows=size)
    sites = guarded(experiment, tmp_path)
    with pytest.raises(SiteError, match=f"north: it has {complaint} than the min_rows"):
        sites.run(data=sites.tables()["data"] | fractions)
    assert all(header_of(Answer, answer).body == "{}" and not tensors_of(answer) for _, _, answer in sites.heard)


def test_exactly_min_rows_are_enough_and_each_site_has_its_own(tmp_path):
    experiment = arrays(tmp_path, (20, 48))
    experiment["data"]["test_fraction"] = 0.5
    sites = guarded(experiment, tmp_path)
    assert_same_models(sites.run(), simulated(experiment))
    sites.limits = Limits(min_rows=25)
    sites.restart("south")
    with pytest.raises(SiteError, match=r"(?s)1 of 2 sites answered.*south: it has fewer training rows"):
        sites.run()


def test_a_site_is_told_at_its_start_and_stays_to_tell_the_coordinator(tmp_path, caplog):
    guarded(tables(tmp_path), tmp_path).workers["north"].check()
    assert "This site has 5 test rows, and its min_rows is 10." in caplog.text


def test_a_request_that_skips_the_survey_is_refused_too(tmp_path):
    sites = Sites(small(tmp_path, rounds=1), tmp_path)
    sites.run()
    sites.limits = Limits(min_rows=13)
    sites.restart("oak")
    refusals = [
        header_of(Answer, sites.ask(site, asked, {})).refusal for site, asked, _ in sites.heard if site == "oak"
    ]
    assert refusals == ["few rows"] * 7


def test_tiles_of_one_image_count_once(tmp_path):
    # Each site trains on 20 tiles of 5 images, and tests on the 4 tiles of another.
    with pytest.raises(SiteError, match="fewer training rows than the min_rows"):
        Sites(images(tmp_path, masked=True), tmp_path, min_rows=6).run()
    with pytest.raises(SiteError, match="fewer test or validation rows than the min_rows"):
        Sites(images(tmp_path, masked=True), tmp_path, min_rows=2).run()


@pytest.mark.parametrize(
    ("changes", "is_refused"),
    [
        ({"local": {"steps": 1, "batch_size": 1}}, True),
        ({"local": {"steps": 3, "batch_size": 3}, "privacy": {"noise": 1.0}}, True),
        ({"local": {"batch_size": 3}, "clients": {"groups": [{"ids": ["south"], "steps": 1}]}}, True),
        ({"local": {"batch_size": 1}, "algorithm": {"name": "admm", "local_tolerance": 1e6}}, True),
        ({"local": {"steps": 5, "batch_size": 2}}, False),
        ({"local": {"epochs": 1, "batch_size": 1}}, False),
    ],
)
def test_an_update_comes_from_enough_rows(changes, is_refused, tmp_path):
    sites = guarded(arrays(tmp_path) | changes, tmp_path)
    if not is_refused:
        assert sites.run().status == "finished"
        return
    with pytest.raises(SiteError, match="south: its update would come from fewer rows than the min_rows"):
        sites.run()
    assert not any(tensors_of(answer) for site, _, answer in sites.heard if site == "south")


def test_a_solver_on_all_rows_is_not_held_to_the_batch_size_and_a_trial_on_few_is_withheld(tmp_path):
    experiment = arrays(tmp_path, (100, 100)) | {
        "algorithm": {"name": "admm", "solver": "lbfgs", "local_tolerance": 1e6}
    }
    assert (sites := Sites(experiment, tmp_path, min_rows=20)).run().status == "finished"
    assert told(sites, "north", "ready")["loss"] is None


def test_held_out_rows_that_are_not_finite_do_not_make_up_the_number(tmp_path):
    def tested(rows):
        return np.where(np.arange(12)[:, None] > 0, np.nan, rows["x"][:12])

    sites = guarded(arrays(tmp_path, x_test=tested, y_test=lambda rows: rows["y"][:12]), tmp_path)
    with pytest.raises(SiteError, match=r"(?s)\(score\).*fewer test or validation rows"):
        sites.run()


def test_nor_do_those_whose_label_the_loss_skips(tmp_path):
    (tmp_path / "loss.py").write_text("import torch\nloss = torch.nn.CrossEntropyLoss(ignore_index=2)\n")
    experiment = arrays(tmp_path, x_test=lambda rows: rows["x"][:12], y_test=lambda rows: np.array([0] + [2] * 11))
    with pytest.raises(SiteError, match=r"(?s)\(ready\).*fewer test or validation rows"):
        guarded(experiment | {"model": {"name": "linear", "loss": f"{tmp_path}/loss.py:loss"}}, tmp_path).run()


def test_scores_by_group_leave_out_a_site_with_a_small_group(tmp_path):
    x, y = blobs([48])[0]
    group = np.array(["f", "m"] * 12 + ["f"] + ["m"] * 23)
    tested = {"x_test": x, "y_test": y, "group_test": group, "client_test": np.repeat(["north", "south"], 24)}
    changes = {key: lambda rows, value=value: value for key, value in tested.items()}
    sites = guarded(arrays(tmp_path, group=lambda rows: np.resize(["f", "m"], 2 * ROWS), **changes), tmp_path)
    result = sites.run()
    by_group = {site for site, _, answer in sites.heard if "test by group/loss" in tensors_of(answer)}
    assert by_group == {"north"} and "leave out south, where one has fewer rows" in result.summary["warnings"][0]
    with torch.no_grad():
        losses = torch.nn.functional.cross_entropy(
            result.model(torch.tensor(x).double()), torch.tensor(y), reduction="none"
        )
    assert result.final["test_loss_worst_group"] == pytest.approx(max(losses[0:24:2].mean(), losses[1:24:2].mean()))
    assert result.final["test_loss"] == pytest.approx(losses.mean())


@pytest.mark.parametrize(
    ("north", "elsewhere"),
    [([777.25], ""), ([777.25, 13.5], ""), (777.25 + np.arange(9), ""), ([777.25], 0), (["2031-07-09"], "")],
    ids=["one", "two", "nine", "one among zeros", "a date"],
)
def test_moments_do_not_give_away_a_few_rows_numbers(north, elsewhere, tmp_path):
    south = np.arange(ROWS) ** 1.5

    def run(folder, special):
        def dose(site, row):
            usual = f"2020-02-{row % 28 + 1:02}" if isinstance(north[0], str) else round(south[row])
            return {"dose": usual if site == "south" else special[row] if row < len(special) else elsewhere}

        folder.mkdir()
        return (sites := guarded(large_tables(folder, extra=dose), folder)), sites.run(folder / "run")

    (sites, result), (without, _) = run(tmp_path / "a", north), run(tmp_path / "b", [])
    assert (
        told(sites, "north", "survey")["columns"]["dose"]["moments"]
        == (told(without, "north", "survey")["columns"]["dose"]["moments"])
    )
    assert 'min_rows rows have were left out of its summaries of "dose"' in result.summary["warnings"][0]
    if not isinstance(north[0], str):
        fitted = json.loads((result.folder / "preprocessing.json").read_text())["features"][0]
        summarised = np.concatenate([south.round(), np.zeros(ROWS if elsewhere == 0 else 0)])
        assert (fitted["mean"], fitted["scale"]) == pytest.approx((summarised.mean(), summarised.std()))


def test_a_quantity_that_few_rows_have_is_withheld_as_a_target_too(tmp_path):
    def cost(site, row):
        return 777 * (row == 0) if site == "north" else row

    sites = guarded(large_tables(tmp_path, cost, task="regression"), tmp_path)
    assert 'summaries of "y"' in sites.run().summary["warnings"][0]
    assert [told(sites, "north", "survey")["target"]["training"][key] for key in ("mean", "squares")] == [0, 0]


@pytest.mark.parametrize("declared", [[], ["illness"]])
def test_a_rare_category_is_not_named_or_counted(declared, tmp_path):
    def illness(site, row):
        if site == "north":
            return {"illness": "kuru" if row < 2 else "gout" if row < 9 else "none"}
        return {"illness": "gout" if row < 10 else "none"}

    sites = guarded(large_tables(tmp_path, extra=illness, categorical=declared), tmp_path)
    sites.run(tmp_path / "run")
    assert told(sites, "north", "detail")["levels"]["illness"] == {"none": ROWS} and b"kuru" not in said(sites)
    assert json.loads((tmp_path / "run" / "preprocessing.json").read_text())["features"][0]["levels"] == [
        "none",
        "gout",
    ]


@pytest.mark.parametrize(("rare", "common"), [("Gone", "gone"), ("2.0", "2"), ("yes", "1")])
def test_a_rare_label_is_not_named_and_trains_if_another_site_names_it(rare, common, tmp_path):
    usual = "0" if common == "1" else "well"

    def outcome(site, row):
        return (rare if row < 3 else usual) if site == "north" else [usual, common][row % 2]

    experiment = large_tables(tmp_path, outcome, task="classification")
    sites = guarded(experiment, tmp_path)
    assert_same_models(sites.run(), simulated(experiment))
    assert list(told(sites, "north", "detail")["labels"]) == [usual]


@pytest.mark.parametrize("classes", [["well"], ["well", "ill"]])
def test_a_label_that_is_rare_everywhere_stops_the_run_unless_the_classes_are_listed(classes, tmp_path):
    def outcome(site, row):
        return "kuru" if row < 4 else classes[row % len(classes)]

    sites = guarded(large_tables(tmp_path, outcome), tmp_path)
    with pytest.raises(SiteError, match=r"min_rows.* List the classes in data\.labels") as refusal:
        sites.run()
    assert b"kuru" not in said(sites) and "kuru" not in str(refusal.value)
    experiment = large_tables(tmp_path, outcome, labels={name: [name] for name in (*classes, "kuru")})
    assert_same_models(guarded(experiment, tmp_path).run(), simulated(experiment))


@pytest.mark.parametrize("kind", ["arrays", "tables"])
def test_a_rare_group_is_not_named(kind, tmp_path):
    names = np.array(["Zebedee", *np.resize(["f", "m"], 2 * ROWS - 1)])
    if kind == "arrays":
        experiment = arrays(tmp_path, group=lambda rows: names)
    else:
        experiment = large_tables(
            tmp_path, extra=lambda site, row: {"g": names[row + ROWS * (site == "south")]}, group="g"
        )
    sites = guarded(experiment, tmp_path)
    with pytest.raises(SiteError, match=r"(?s)1 of 2 sites.*north: it has a label, group or token .* min_rows"):
        sites.run()
    assert b"ebedee" not in said(sites)


def test_the_highest_of_integer_inputs_and_targets_is_not_told(tmp_path):
    def with_one(value, integers):
        integers.flat[0] = value
        return integers

    changes = {"x": lambda rows: with_one(987_654, (rows["x"] > 0) * 3), "y": lambda rows: with_one(4321, rows["y"])}
    experiment = arrays(tmp_path, **changes) | {"model": {"name": "linear", "loss": "mae"}, "local": {"lr": 1e-7}}
    sites = guarded(experiment, tmp_path)
    assert_same_models(sites.run(), simulated(experiment))
    assert [told(sites, "north", "survey")["form"][key] for key in ("highest_token", "highest_label")] == [3, 2]
    for model in ({"name": "linear"}, {"name": "lstm", "loss": "mae", "width": 2}):
        with pytest.raises(SiteError, match=r"north: it has a label, group or token .* min_rows"):
            sites.run(model=model)
    bodies = " ".join(header_of(Answer, answer).body for _, asked, answer in sites.heard if asked.topic == "survey")
    assert "987654" not in bodies and "4321" not in bodies


def test_classes_that_count_up_from_zero_need_not_be_common(tmp_path):
    experiment = arrays(tmp_path, y=lambda rows: np.arange(2 * ROWS) % 10)
    assert_same_models(guarded(experiment, tmp_path).run(), simulated(experiment))


def with_image(root, place, pixels):
    (root / place).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(root / place)


def test_a_rare_label_of_images_is_not_named(tmp_path):
    experiment, grey = images(tmp_path, masked=False), np.full((16, 16), 9)
    experiment["data"]["test_fraction"] = 0.0
    with_image(tmp_path, "images/north/Class 1/7.png", grey)
    sites = Sites(experiment, tmp_path, min_rows=2)
    assert_same_models(sites.run(), simulated(experiment))
    assert list(told(sites, "north", "survey")["labels"]) == ["class 2"]
    with_image(tmp_path, "images/north/Zebedee/7.png", grey)
    sites = Sites(experiment, tmp_path, min_rows=2)
    with pytest.raises(SiteError, match=r"north: it has a label, group or token .* min_rows"):
        sites.run()
    assert b"ebedee" not in said(sites)
    experiment["data"]["labels"] = {"low": ["class 0", "class 1"], "high": ["class 2"], "odd": ["Zebedee"]}
    assert_same_models(Sites(experiment, tmp_path, min_rows=2).run(), simulated(experiment))


def test_a_mask_value_of_one_image_is_not_named(tmp_path):
    experiment = images(tmp_path, masked=True)
    experiment["data"]["test_fraction"] = 0.0
    with_image(tmp_path, "images/north/masks/0.png", np.full((16, 16), 77))
    sites = Sites(experiment, tmp_path, min_rows=2)
    with pytest.raises(SiteError, match=r"north: it has a label, group or token .* min_rows"):
        sites.run()
    assert told(sites, "north", "survey")["mask_values"] == [0, 200]


def assert_as_simulated_on_the_agreed_rows(experiment, folder):
    sites = guarded(experiment, folder)
    ours = sites.run(folder / "run")
    with quietly():
        theirs = simulate(read_tables(experiment), rows_as_agreed(sites.bundle, RunFolder(folder / "run")))
    assert_same_models(ours, theirs)
    assert_same_history(ours, theirs)
    return ours


@pytest.mark.slow
def test_a_rehearsals_simulation_has_the_preprocessing_that_the_sites_agreed(tmp_path):
    def extra(site, row):
        return {"dose": row if site == "south" or row < 3 else "", "sex": "fm"[row % 2]}

    (tests := tmp_path / "tests").mkdir()
    tables(tests, extra=extra)
    experiment = tables(tmp_path, extra=extra, rows=ROWS, group="sex", test_path=str(tests)) | {"rounds": 2}
    ours = assert_as_simulated_on_the_agreed_rows(experiment, tmp_path)
    with pytest.raises(AssertionError):
        assert_same_models(ours, simulated(experiment))


@pytest.mark.slow
def test_the_heart_hospitals_work_with_the_defaults(shared, tmp_path):
    experiment = {"rounds": 5, "dtype": "float64", "data": {"name": "heart", "path": str(shared / "data" / "heart")}}
    ours = assert_as_simulated_on_the_agreed_rows(experiment, tmp_path)
    assert '"ca"' in ours.summary["warnings"][0]
    assert ours.final["test_accuracy"] == pytest.approx(simulated(experiment).final["test_accuracy"], abs=0.02)


def test_no_experiment_has_the_key(tmp_path):
    sites = guarded(arrays(tmp_path), tmp_path)
    for changes in ({"min_rows": 1}, {"engine": {"min_rows": 1}}, {"data": sites.tables()["data"] | {"min_rows": 1}}):
        with pytest.raises(fedkeel.Error, match="min_rows is not a"):
            sites.run(**changes)
