"""What sites agree on, what they disclose in doing so, and what they refuse."""

import json

import pytest
import torch
from transports.sites.in_process import Sites, assert_as_simulated, assert_same_models, simulated, small
from transports.sites.site_files import images, tables

import fedkeel
from fedkeel.errors import SiteError
from fedkeel.transports.sites.messages import Answer
from fedkeel.transports.sites.wire import header_of, tensors_of

TARGETS = {
    "words": lambda site, row: (["ill", "well"] if site == "north" else ["Well", "gone", "Well"])[row % 2],
    "whole numbers": lambda site, row: row % 3 + (site == "south"),
    "too many whole numbers together": lambda site, row: row % 12 + 12 * (site == "south"),
    "measurements": lambda site, row: f"{row * 1237 + 1000}e-3",
}


@pytest.mark.parametrize("kind", TARGETS)
def test_tables_are_encoded_as_in_a_simulation(kind, tmp_path):
    experiment = tables(tmp_path, TARGETS[kind])
    sites = Sites(experiment, tmp_path)
    ours, theirs = sites.run(tmp_path / "ours"), simulated(experiment, tmp_path / "theirs")
    assert_same_models(ours, theirs)
    fitted = [json.loads((tmp_path / run / "preprocessing.json").read_text()) for run in ("ours", "theirs")]
    assert fitted[0] == fitted[1]
    said = b"".join(answer for _, _, answer in sites.heard)
    cells = [line.split(",")[3].encode() for line in (tmp_path / "north.csv").read_text().splitlines()[2:8]]
    assert all(b"." in cell and cell not in said for cell in cells) and b"2020-01" not in said and b"e-3" not in said


@pytest.mark.slow
def test_a_client_column_groups_and_test_files(tmp_path):
    experiment = tables(tmp_path, extra=lambda site, row: {"at": "pq"[row % 5 < 2]}, client="at", group="ward")
    assert "test_accuracy_worst_group" in assert_as_simulated(experiment, tmp_path)[0].final
    (tests := tmp_path / "tests").mkdir()
    tables(tests, lambda site, row: ["no", "yes"][row % 3 == 0])
    assert_as_simulated(tables(tmp_path, test_path=str(tests)), tmp_path)


@pytest.mark.slow
def test_the_heart_hospitals(shared, tmp_path):
    data = {"name": "heart", "path": str(shared / "data" / "heart")}
    assert_as_simulated({"rounds": 3, "dtype": "float64", "data": data, "algorithm": {"name": "scaffold"}}, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
def test_images_of_which_a_site_lacks_a_class(masked, tmp_path):
    assert_as_simulated(experiment := images(tmp_path, masked), tmp_path)
    del experiment["data"]["tile" if masked else "size"]
    with pytest.raises(fedkeel.Error, match=r"data\.size is required across sites"):
        Sites(experiment, tmp_path).run()


@pytest.mark.parametrize(("text", "every"), [("Zebedee", 1), ("Zebedee", 2), ("Zebedee has a cough", 6)])
def test_names_and_comments_do_not_leave_as_categories(text, every, tmp_path):
    def patient(site, row):
        return {"patient": "nothing" if row % every else text + "z" * row}

    sites = Sites(tables(tmp_path, extra=patient), tmp_path)
    with pytest.raises(SiteError, match=r"patient.* has values that occur only once at north.* south"):
        sites.run()
    assert not any(b"ebedee" in answer for _, _, answer in sites.heard)


def test_no_exceptions_text_leaves(tmp_path, caplog):
    sites = Sites(tables(tmp_path), tmp_path)
    (tmp_path / "north.csv").write_text((tmp_path / "north.csv").read_text().replace("2020-01-05", "Zebedee"))
    with pytest.raises(SiteError, match="north: its files do not fit the experiment") as failure:
        sites.run()
    assert "Zebedee" in caplog.text and "Zebedee" not in str(failure.value)
    assert not any(b"ebedee" in answer for _, _, answer in sites.heard)
    assert header_of(Answer, sites.workers["south"].answer(b"nonsense")).refusal == "unsigned"


def test_a_site_is_told_of_a_number_that_is_too_large(tmp_path):
    sites = Sites(tables(tmp_path, extra=lambda site, row: {"dose": "1e200" if row % 2 else row}), tmp_path)
    with pytest.raises(fedkeel.Error, match=r"north\.csv: column .dose. has a number over"):
        sites.workers["north"].check()


def test_a_site_predicts_from_files_in_its_own_format(tmp_path):
    sites = Sites(tables(tmp_path), tmp_path)
    header, _, body = (tmp_path / "north.csv").read_text().partition("\n")
    (tmp_path / "north.csv").write_text(body)
    sites.restart("north", sites.tables(data=sites.tables()["data"] | {"columns": header.split(",")}))
    sites.run()
    assert len(fedkeel.load(next((tmp_path / "north").iterdir())).predict(tmp_path / "north.csv")) == 24


def test_a_missing_column_is_named_with_its_site(tmp_path):
    sites = Sites(tables(tmp_path, extra=lambda site, row: {"height": row} if site == "south" else {}), tmp_path)
    with pytest.raises(SiteError, match=r"Site north has no column .height., which site south has"):
        sites.run(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_site_holds_the_coordinator_to_its_own_copy(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(6, 3)\n")
    (tmp_path / "other.py").write_text((tmp_path / "net.py").read_text())
    model, privacy = {"name": f"{tmp_path}/net.py:build", "personal": ["bias"]}, {"noise": 1.0, "at": "client"}
    sites = Sites(small(tmp_path, model=model, privacy=privacy), tmp_path)
    for change in (
        {"privacy": privacy | {"noise": 0.5}},
        {"model": model | {"personal": ["weight"]}},
        {"model": model | {"name": f"{tmp_path}/other.py:build"}},
    ):
        with pytest.raises(SiteError, match="ash: its copy of the experiment has another"):
            sites.run(**change)
    (changed := tmp_path / "changed").mkdir()
    (changed / "net.py").write_text((tmp_path / "net.py").read_text() + "# Edited.\n")
    with pytest.raises(SiteError, match="ash: its copy of the experiment has another"):
        sites.run(model=model | {"name": f"{changed}/net.py:build"})
    assert not any(request.topic == "train" for _, request, _ in sites.heard)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"partition": {"clients": 3}}, "partition cannot be used across sites"),
        ({"attack": {"name": "sign_flip", "clients": 1}}, "attack cannot be used across sites"),
        ({"algorithm": {"name": "centralized"}}, "moves all rows to one place"),
        ({"data": {"name": "adult"}}, "a site holds its own tables, images, texts"),
        ({"data": {"name": "huggingface", "dataset": "a/b", "target": "y"}}, "each site reads a folder of its own"),
        ({"privacy": {"noise": 1.0}, "data": {"name": "text"}}, "public_summaries = true"),
        ({"data": {"name": "arrays", "path": "rows.npz"}}, "each site names its own files"),
        ({"privacy": {"noise": 1.0, "secret": False}}, "every party knows the seed"),
        ({"privacy": {"noise": 1.0}, "data": {"name": "heart"}}, "public_summaries = true"),
        ({"privacy": {"noise": 1.0, "at": "client"}, "engine": {"quorum": 1}}, "must have the same sites"),
        ({"early_stopping": {"metric": "auroc"}}, "no row's score leaves a site"),
        ({"algorithm": {"name": "lightyear"}, "data": {"name": "arrays", "validation_fraction": 0}}, "judge their"),
        ({"engine": {"quorum": 3}}, "there are only 2 sites"),
        ({"engine": {"sites": ["a", "../b"]}}, "A name is up to"),
        ({"engine": {"sites": ["a", "A"]}}, "names a site twice"),
        ({}, "is not a coordinator's folder|needs Flower"),
    ],
)
def test_what_cannot_work_is_refused_before_any_site_is_asked(changes, complaint):
    engine = {"name": "flower", "sites": ["a", "b"]} | changes.get("engine", {})
    with pytest.raises(fedkeel.Error, match=complaint):
        fedkeel.run({"rounds": 1, "data": {"name": "arrays"}} | changes | {"engine": engine})


def updates(sites):
    return [tensors_of(answer) for _, request, answer in sites.heard if request.topic == "train"]


@pytest.mark.slow
def test_a_site_adds_noise_of_its_own_and_sends_nothing_else(tmp_path):
    privacy = {"noise": 3.0, "clip": 0.01, "at": "client"}
    sites = Sites(small(tmp_path, privacy=privacy, rounds=1, model={"name": "mlp", "hidden": [300]}), tmp_path)
    sites.run(), sites.run()
    assert all(list(sent) == ["upload/dx/values"] for sent in updates(sites))
    noise = torch.stack([sent["upload/dx/values"] for sent in updates(sites)])
    assert noise.std(1).numpy() == pytest.approx(3.0 * 0.01, rel=0.1)
    assert (torch.corrcoef(noise) - torch.eye(8)).abs().max() < 0.15


@pytest.mark.slow
def test_a_round_run_again_releases_nothing_new_and_a_site_stops_at_its_own_budget(tmp_path):
    sites = Sites(small(tmp_path, privacy={"epsilon": 5.0, "at": "client"}, rounds=2, checkpoint_every=9), tmp_path)
    sites.meddle = lambda site, request, answer: [] if request.topic == "score" else [answer]
    with pytest.raises(SiteError):
        sites.run(tmp_path / "run")
    sites.meddle = lambda site, request, answer: [answer]
    assert sites.run(tmp_path / "run", resume=True).final["epsilon"] <= 5.0
    first, again = (torch.stack([sent["upload/dx/values"] for sent in updates(sites)[i : i + 8]]) for i in (0, 8))
    assert torch.equal(first, again)
    # A coordinator that asks for a third round, as if it had kept no count.
    request = next(request for _, request, _ in reversed(sites.heard) if request.topic == "train")
    third = request.model_copy(update={"body": request.body.replace('"round":2', '"round":3')})
    answer = sites.ask("oak", third, {"message/x": first[0]})
    assert header_of(Answer, answer).refusal == "budget spent"


@pytest.mark.slow
def test_noise_at_the_coordinator_is_not_from_the_seed(tmp_path):
    experiment = small(tmp_path, privacy={"noise": 2.0, "clip": 0.1}, rounds=1, model={"name": "mlp", "hidden": [300]})
    sites = Sites(experiment, tmp_path)
    gap = sites.run().weights["1.weight"] - sites.run().weights["1.weight"]
    assert float(gap.std()) == pytest.approx(2**0.5 * 2.0 * 0.1 / 4, rel=0.1)
    assert all(sent["upload/dx/values"].norm() <= 0.1 * 1.001 for sent in updates(sites))


@pytest.mark.slow
def test_under_privacy_a_sites_own_model_stays_there(tmp_path):
    sites = Sites(
        small(tmp_path, algorithm={"name": "ditto"}, privacy={"noise": 1.0, "at": "client"}, rounds=1), tmp_path
    )
    assert not sites.run().models
    assert [tensors_of(answer) for _, request, answer in sites.heard if request.topic == "conclude"] == [{}] * 4
    assert len(list(tmp_path.glob("*/*/model.safetensors"))) == 4
