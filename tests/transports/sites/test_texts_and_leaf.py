"""Text, LEAF and Hugging Face data across sites."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from transports.sites.in_process import Sites, assert_same_history, assert_same_models, simulated
from transports.sites.site_files import QUICK, leaf, reviews, speeches
from transports.sites.test_min_rows import assert_as_simulated_on_the_agreed_rows, guarded, said, told

import fedkeel
from fedkeel.errors import SiteError
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.wire import header_of, pack

pytestmark = pytest.mark.slow


def assert_encoded_as_simulated(experiment, folder, sites=None):
    sites = sites or Sites(experiment, folder / "sites")
    ours, theirs = sites.run(folder / "ours"), simulated(experiment, folder / "theirs")
    assert_same_models(ours, theirs)
    assert_same_history(ours, theirs)
    fitted = [(folder / run / "preprocessing.json").read_text() for run in ("ours", "theirs")]
    assert fitted[0] == fitted[1]
    return json.loads(fitted[0])


def test_speakers_agree_on_one_alphabet(tmp_path):
    fitted = assert_encoded_as_simulated(speeches(tmp_path), tmp_path)
    assert {"n", "é", "😀"} <= set(fitted["alphabet"])
    at_site = fedkeel.load(next((tmp_path / "sites" / "north").iterdir()))
    assert at_site.predict(["to b"]) == fedkeel.load(tmp_path / "ours").predict(["to b"])


def test_a_site_with_one_speakers_file_need_not_name_it_after_itself(tmp_path):
    experiment = speeches(tmp_path)
    sites = Sites(experiment, tmp_path / "sites")
    (own := tmp_path / "ours.txt").write_bytes((tmp_path / "texts" / "south.txt").read_bytes())
    sites.bundle.files["south"] = {"path": own}
    sites.restart("south")
    assert_encoded_as_simulated(experiment, tmp_path, sites)


def test_a_rare_character_is_not_named_and_is_read_as_unknown(tmp_path):
    experiment = speeches(tmp_path, north="§")
    sites = guarded(experiment, tmp_path / "sites")
    sites.run()
    assert "§".encode() not in said(sites) and told(sites, "north", "survey")["withheld"]
    ours = assert_as_simulated_on_the_agreed_rows(experiment, tmp_path)
    assert "no site named is read as unknown" in ours.summary["warnings"][0]
    assert "§" not in json.loads((ours.folder / "preprocessing.json").read_text())["alphabet"]
    assert "§" in assert_encoded_as_simulated(experiment, tmp_path / "all")["alphabet"]


def test_text_in_which_every_character_is_rare_is_refused(tmp_path):
    experiment = speeches(tmp_path)
    for site in ("north", "south"):
        (tmp_path / "texts" / f"{site}.txt").write_text("".join(map(chr, range(0x4E00, 0x5000))), "utf-8")
    with pytest.raises(SiteError, match="No character is in as many training rows"):
        guarded(experiment, tmp_path).run()


TARGETS = {
    "numbers of classes": lambda site, row: row % 2 + 3 * (site == "south"),
    "words": lambda site, row: ["ab", "bc"][site == "south"][row % 2],
    "a negative number at one site": lambda site, row: row % 3 - (site == "south"),
    "a fraction at one site": lambda site, row: row / (1 + (site == "south")),
    "words at one site": lambda site, row: "ab"[row % 2] if site == "north" else row % 2 + 0.5,
}


@pytest.mark.parametrize("kind", TARGETS)
def test_leaf_targets_are_those_of_all_sites(kind, tmp_path):
    assert_encoded_as_simulated(leaf(tmp_path, TARGETS[kind], shape=[1, 2, 2]), tmp_path)


@pytest.mark.parametrize("tested", [("north", "south"), ("north", "elsewhere")], ids=["by user", "shared"])
def test_leaf_test_files(tested, tmp_path):
    experiment = leaf(tmp_path, test_path=leaf(tmp_path / "tests", sites=tested, rows=7)["data"]["path"])
    ours, theirs = Sites(experiment, tmp_path).run(), simulated(experiment)
    assert_same_models(ours, theirs)
    assert ours.final["test_loss"] == pytest.approx(theirs.final["test_loss"])


def test_labelled_texts_have_the_length_of_the_longest_at_any_site(tmp_path):
    assert assert_encoded_as_simulated(reviews(tmp_path), tmp_path)["length"] == len("very very dull")


def test_the_length_of_a_few_texts_is_not_told(tmp_path):
    experiment = reviews(tmp_path, north="dull " * 9)
    ours = assert_as_simulated_on_the_agreed_rows(experiment, tmp_path)
    assert "Only the last 14 characters of a longer text" in ours.summary["warnings"][0]
    assert assert_encoded_as_simulated(experiment, tmp_path / "all")["length"] == 45


@pytest.mark.parametrize(("usual", "rare"), [(["ill", "well"], "kuru"), ([0, 1], 4321)])
def test_a_rare_label_is_not_named_and_trains_if_another_site_names_it(usual, rare, tmp_path):
    def labelled(at_south):
        return leaf(tmp_path, lambda site, row: rare if row < (at_south if site == "south" else 2) else usual[row % 2])

    sites = guarded(labelled(0), tmp_path)
    with pytest.raises(SiteError, match=r"north: it has a label, group or token .* min_rows"):
        sites.run()
    assert not any(str(rare) in header_of(Answer, answer).body for _, _, answer in sites.heard[:4])
    assert_same_models(guarded(experiment := labelled(10), tmp_path).run(), simulated(experiment))


def test_labels_that_are_all_rare_are_not_taken_for_a_quantity(tmp_path):
    with pytest.raises(SiteError, match="No label has as many rows at any site"):
        guarded(leaf(tmp_path, lambda site, row: f"case {row}"), tmp_path).run()


def test_sites_whose_rows_differ_are_named(tmp_path):
    sites = Sites(leaf(tmp_path), tmp_path)
    sites.bundle.files["south"] = {"path": Path(reviews(tmp_path / "other")["data"]["path"])}
    sites.restart("south")
    with pytest.raises(SiteError, match=r"differ in their inputs: north has shape \[4\], and south has text"):
        sites.run()


@pytest.mark.parametrize(
    "change",
    [
        {"highest": 10**9},
        {"inputs": [0]},
        {"inputs": {"rows": 0, "characters": 0, "longest": 5, "withheld": False}},
        {"inputs": {"rows": 1, "characters": 10**9, "longest": 10**9, "withheld": False}},
    ],
)
def test_a_summary_beyond_its_bounds_is_discarded(change, tmp_path):
    def meddle(site, request, answer):
        body = json.loads(header_of(Answer, answer).body) | change
        return [pack(Answer(ticket=request.ticket, body=json.dumps(body)), {})]

    sites = Sites(reviews(tmp_path), tmp_path)
    sites.meddle = meddle
    with pytest.raises(SiteError, match="0 of 2 sites answered"):
        sites.run(engine={"attempts": 1})


def test_a_run_on_text_resumes(tmp_path):
    experiment = speeches(tmp_path) | {"rounds": 2}
    Sites(experiment, tmp_path / "sites").run(tmp_path / "run", rounds=1)
    assert_same_models(Sites(experiment, tmp_path / "sites").run(tmp_path / "run", resume=True), simulated(experiment))


def saved(folder, inputs, **keys):
    datasets = pytest.importorskip("datasets", reason="needs the datasets extra")
    columns = {"given": inputs, "label": ["dark", "light"] * 20, "writer": ["ann"] * 22 + ["bob"] * 18}
    rows = datasets.Dataset.from_dict(columns).class_encode_column("label")
    datasets.DatasetDict(train=rows, test=rows.select([0, 1, 2, 38, 39])).save_to_disk(folder / "saved")
    data = {"name": "huggingface", "path": str(folder / "saved"), "target": "label", "client": "writer"}
    return QUICK | {"data": data | keys}


def test_a_hugging_face_table(tmp_path):
    assert assert_encoded_as_simulated(saved(tmp_path, np.arange(40) ** 1.5), tmp_path)["kind"] == "table"


def test_hugging_face_texts(tmp_path):
    experiment = saved(tmp_path, [f"{i} is {['dull', 'bright'][i % 2]}" for i in range(40)], input="given")
    assert assert_encoded_as_simulated(experiment | {"model": {"name": "lstm", "width": 3}}, tmp_path)["kind"] == "text"


def test_hugging_face_images_need_their_size(tmp_path):
    experiment = saved(tmp_path, [Image.new("L", (8, 8), 200 * (i % 2) + i) for i in range(40)])
    with pytest.raises(fedkeel.Error, match=r"data\.channels is required across sites"):
        Sites(experiment, tmp_path).workers["ann"].check()
    experiment["data"] |= {"channels": 1, "size": 4}
    assert assert_encoded_as_simulated(experiment, tmp_path)["kind"] == "images"


def test_text_trains_with_noise_once_its_alphabet_may_be_disclosed(tmp_path):
    experiment = speeches(tmp_path) | {"privacy": {"noise": 1.0, "at": "client", "public_summaries": True}}
    assert Sites(experiment, tmp_path).run().status == "finished"
