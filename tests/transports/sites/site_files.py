"""Small experiments on the files of two sites."""

import json

import numpy as np
from PIL import Image

QUICK = {"rounds": 1, "dtype": "float64", "engine": {"kernel": "loop"}, "model": {"name": "linear"}}
LSTM = {"model": {"name": "lstm", "width": 3, "embedding": 2}}


def tables(folder, target=lambda site, row: ["no", "yes"][row % 2], extra=None, rows=24, **data):
    """Two sites that write the same things differently."""
    rng = np.random.default_rng(0)
    for site, (yes, no, mark, wards) in {"north": ("yes", "no", ",", "AB"), "south": ("1", "0", ";", "BC")}.items():
        cells = [
            {
                "weight": f"{rng.normal(70, 9):.4f}".replace(".", "," if mark == ";" else ".") if row % 7 else "",
                "smokes": yes if rng.random() < 0.4 else no,
                "ward": wards[row % 3 == 0],
                "seen": f"2020-01-{row % 28 + 1:02}",
                "y": target(site, row),
            }
            | (extra(site, row) if extra else {})
            for row in range(rows)
        ]
        names = sorted(cells[0], reverse=site == "south")
        lines = [names, *([str(row[name]) for name in names] for row in cells)]
        (folder / f"{site}.csv").write_text("\n".join(mark.join(line) for line in lines))
    return QUICK | {"data": {"name": "table", "path": str(folder / "*.csv"), "target": "y"} | data}


def images(folder, masked):
    """One of the sites lacks two classes."""
    rng = np.random.default_rng(0)
    for site, labels in {"north": [2], "south": [0, 1, 2]}.items():
        for number in range(6):
            label, root = labels[number % len(labels)], folder / "images" / site
            files = {root / ("images" if masked else f"class {label}"): rng.integers(256, size=(16, 16))}
            files |= {root / "masks": 100 * label * (rng.random((16, 16)) < 0.5)} if masked else {}
            for place, pixels in files.items():
                place.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.png")
    data = {"name": "images", "path": str(folder / "images"), "channels": 1, "augment": ["flip", "shift"]}
    model = {"name": "unet", "width": 2, "depth": 1} if masked else {"name": "linear"}
    return QUICK | {"data": data | {"tile" if masked else "size": 8}, "model": model}


def speeches(folder, north=""):
    """Each speaker has characters that the other lacks. `north` is said ten words into that speaker's text."""
    rng = np.random.default_rng(0)
    (folder / "texts").mkdir()
    for site, words in {"north": ["to ", "be ", "not "], "south": ["to ", "bé ", "😀 "]}.items():
        said = list(rng.choice(words, 150))
        said.insert(10, north if site == "north" else "")
        (folder / "texts" / f"{site}.txt").write_text("".join(said), "utf-8")
    return QUICK | LSTM | {"data": {"name": "text", "path": str(folder / "texts"), "length": 6}}


def leaf(folder, target=lambda site, row: row % 2, inputs=None, sites=("north", "south"), rows=60, **data):
    """One file with a user for each site. By default a row is four numbers."""
    rng = np.random.default_rng(0)
    inputs = inputs or (lambda site, row: rng.normal(size=4).tolist())
    held = {
        site: {"x": [inputs(site, row) for row in range(rows)], "y": [target(site, row) for row in range(rows)]}
        for site in sites
    }
    folder.mkdir(exist_ok=True)
    (folder / "users.json").write_text(json.dumps({"users": sites, "user_data": held}))
    return QUICK | {"data": {"name": "leaf", "path": str(folder / "users.json")} | data}


def reviews(folder, north=None):
    """Labelled texts, which are longer at one site. `north` is that site's first."""

    def text(site, row):
        usual = ["so good", "dull"] if site == "north" else ["fine", "very very dull"]
        return north if north and (site, row) == ("north", 0) else usual[row % 2]

    return leaf(folder, lambda site, row: "+-"[row % 2], text) | LSTM
