"""Made-up rows, in the form in which LEAF's own scripts write each of its data sets."""

import json

import pytest
import torch
from data.samples import load, tensors, train, write

import fedkeel


def leaf_file(path, users, **more):
    held = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    sizes = [len(y) for _, y in users.values()]
    write(path, json.dumps({"users": list(users), "num_samples": sizes, "user_data": held, **more}))
    return {"name": "leaf", "path": str(path), "test_fraction": 0.0}


def texts_and_labels(data):
    loaded = load(data)
    (x, y), encoding = tensors(loaded), loaded.federation.preprocessing
    texts = ["".join(encoding.alphabet[token - 1] for token in row if token) for row in x.tolist()]
    return texts, [encoding.labels[label] for label in y.tolist()]


def tweet(text, query="NO_QUERY", origin=("training",)):
    return ["1467810369", "Mon Apr 06 22:19:45 PDT 2009", query, "ann", text, *origin]


def test_sent140_gives_the_tweet(tmp_path):
    users = {
        "ann": ([tweet("so sad"), tweet("yes", "kindle2", ["test"]), tweet("five fields", origin=[])], [0, 1, 1]),
        "bob": ([tweet("http://pics/cat.jpg")], [1]),
    }
    found = texts_and_labels(leaf_file(tmp_path / "all_data.json", users))
    assert found == (["so sad", "yes", "five fields", "http://pics/cat.jpg"], ["0", "1", "1", "1"])


def test_sent140_is_learnt_and_predicted_from_the_tweet(tmp_path):
    rows = [tweet("so sad"), tweet("so happy")] * 8, [0, 1] * 8
    data = leaf_file(tmp_path / "all_data.json", {"ann": rows, "bob": rows})
    local = {"optimizer": "adam", "lr": 0.05, "batch_size": 4}
    result = train(data, rounds=5, model={"name": "lstm", "width": 16}, local=local)
    assert result.predict(data["path"])["prediction"].to_pylist() == ["0", "1"] * 16


def test_shakespeare_keeps_every_character_apart(tmp_path):
    speech = " " * 80 + "To be, or NOT to be: 1 [2]?\nT t"
    x, y = [speech[i : i + 80] for i in range(len(speech) - 80)], list(speech[80:])
    data = leaf_file(tmp_path / "all_data.json", {"HAMLET_HAMLET": (x, y)}, hierarchies=["HAMLET"])
    texts, labels = texts_and_labels(data)
    assert texts == x
    assert labels == y


@pytest.mark.parametrize("width", [784, 60], ids=["femnist", "synthetic"])
def test_numbers_are_kept(tmp_path, width):
    x, y = torch.linspace(0, 1, 3 * width).view(3, width), [61, 0, 4]
    found = tensors(load(leaf_file(tmp_path / "data.json", {"f0000_14": (x.tolist(), y)})))
    assert found[0].tolist() == x.tolist() and found[1].tolist() == y


WORDS = ["<BOS>", "well", "said", "<EOS>", "<PAD>"]
ORIGIN = {"subreddit": "news", "created_utc": 1512086400, "score": 1}


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (["000001.jpg", "000404.jpg"], [1.0, 0.0], "lists image files, as LEAF's CelebA does"),
        ([[WORDS, WORDS]], [{"target_tokens": [WORDS, WORDS], "count_tokens": [[1] * 5] * 2}], "LEAF's Reddit"),
        ([[WORDS]], [[WORDS]], "LEAF's Reddit"),
        (["well said"], [ORIGIN], "LEAF's Reddit"),
        ([WORDS, WORDS[:3]], [0, 1], 'ending in such as "<PAD>"'),
        ([["0.5", "1.5"]], [0], "numbers without quotes"),
        ([["a long text", "train"]], [0], "not clear which is the text"),
    ],
)
def test_the_others_are_refused_with_the_cause(tmp_path, x, y, cause):
    data = leaf_file(tmp_path / "data.json", {"1": (x, y)})
    for read in (lambda: load(data), lambda: fedkeel.init(data["path"], out=tmp_path / "a.toml")):
        with pytest.raises(fedkeel.Error, match=cause):
            read()
