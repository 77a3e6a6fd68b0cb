"""Whatever a file holds, reading it gives data or a `fedkeel.Error` that names it, in little time and memory.

`FUZZ_CASES=500 FUZZ_SEED=1 pytest tests/data/test_fuzz.py` runs a longer campaign. A case's files are made from the
seed and its number alone, and those of each failure are left in the test's temporary folder.
"""

import csv
import datetime
import decimal
import gzip
import io
import json
import os
import random
import shutil
import struct
import tarfile
import traceback
import warnings
import zlib
from collections import Counter
from functools import cache, partial

import clevercsv  # noqa: F401  Imported once, and not in each forked child.
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from capped import capped, one_case
from data.damage import WORDS, mutated, mutated_json, mutated_zip, odd_value, reshaped
from data.samples import HEADER, as_text, load, patients, table, train
from PIL import Image
from pyarrow import parquet

import fedkeel
from fedkeel.data.description import describe
from fedkeel.storage.schema import parse_preprocessing

pytestmark = pytest.mark.slow

CASES, SEED = int(os.environ.get("FUZZ_CASES", "30")), os.environ.get("FUZZ_SEED", "0")
ROWS = patients(12)


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def saved(write):
    write(content := io.BytesIO())
    return content.getvalue()


def odd_rows(rng):
    rows = [HEADER, *ROWS[: rng.choice([1, 3, 12, 12])]]
    rows = [list(row) for row in rows]
    for _ in range(rng.choice([1, 1, 2, 6])):
        words, row, column = rng.sample(WORDS, 2), rng.randrange(len(rows)), rng.randrange(len(HEADER))
        match rng.choice(["cell", "cell", "column", "row", "all"]):
            case "row":
                rows.insert(row, [rng.choice(words) for _ in range(rng.choice([1, len(HEADER), len(HEADER) + 1]))])
            case "all" if rng.random() < 0.3:
                rows = [[rng.choice(words) for _ in cells] for cells in rows]
            case where:
                for cells in rows[1:] if where == "column" else [rows[row]]:
                    cells[column : column + 1] = [rng.choice(words)]
    return rows


def delimited(rng):
    separator, encoding = rng.choice(",;\t|"), rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"])
    if rng.random() < 0.4:
        return {"a.csv": mutated(rng, as_text(ROWS, separator=separator).encode(encoding))}
    csv.writer(text := io.StringIO(), delimiter=separator, escapechar="\\").writerows(odd_rows(rng))
    return {rng.choice(["a.csv", "a.tsv", "\udce9 test.csv"]): text.getvalue().encode(encoding, "replace")}


def json_lines(rng):
    lines = (json.dumps(dict(zip(HEADER, row, strict=True)), default=str) for row in ROWS)
    return {rng.choice(["a.jsonl", "a.data"]): mutated(rng, "\n".join(lines).encode())}


def book_of(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append([cell.replace("\0", "") if isinstance(cell, str) else cell for cell in row])
    book.create_sheet("notes").append(["none"])
    return saved(book.save)


@cache
def sound_book():
    return book_of([HEADER, *ROWS])


def workbook(rng):
    return {"a.xlsx": book_of(odd_rows(rng)) if rng.random() < 0.25 else mutated_zip(rng, sound_book(), "sheet1")}


def odd_column(rng):
    small = pa.array(range(len(ROWS)), pa.int32())
    huge = pa.array([rng.choice([0, 2**62, -(2**62), None]) for _ in ROWS], pa.int64())
    texts = pa.array([rng.choice(WORDS) for _ in ROWS])
    times = [pa.timestamp("ms"), pa.timestamp("ns", "Nowhere/Land"), pa.timestamp("us", "+02:00"), pa.duration("s")]
    return rng.choice(
        [
            huge.view(rng.choice([*times, pa.uint64(), pa.float64(), pa.binary(8), pa.time64("us")])),
            pa.array([rng.choice([0, 2**31 - 1]) for _ in ROWS], pa.int32()).view(pa.date32()),
            small.cast(pa.float32()).cast(pa.float16()),
            texts.cast(rng.choice([pa.binary(), pa.large_string(), pa.string_view()])),
            texts.dictionary_encode(),
            pa.array([b"\xff"] * len(ROWS)).view(rng.choice([pa.binary(), pa.string()])),
            pa.nulls(len(ROWS)),
            pa.array(
                [rng.choice([[1], {"a": 1}, decimal.Decimal("1e30"), datetime.time(1), float("inf")])] * len(ROWS)
            ),
        ]
    )


def columnar(rng):
    names, columns = list(HEADER), [pa.array(cells) for cells in zip(*ROWS, strict=True)]
    if made_up := rng.random() < 0.5:
        columns[rng.choice([0, 3, -1])] = odd_column(rng)
        names[1] = rng.choice([names[1]] * 3 + [rng.choice(WORDS), "age.x"])
    options = {"compression": rng.choice(["none", "snappy", "zstd"]), "store_schema": rng.random() < 0.5}
    content = saved(partial(parquet.write_table, pa.table(columns, names=names), row_group_size=8, **options))
    return {"a.parquet": content if made_up else mutated(rng, content)}


def odd_array(rng, like):
    kind = rng.choice(["?", "u1", ">i2", "u8", "f2", ">f8", "g", "c8", "S3", "U3", "M8[s]", "O", "V4", "i4,f4"])
    shape = rng.choice([like.shape, like.shape, (), (0,), (10**12, 0), (len(like), 1), (len(like), *[1] * 30)])
    if kind == "O" or rng.random() < 0.5:
        return np.zeros(shape, kind)
    return np.frombuffer(rng.randbytes(int(np.prod(shape)) * np.dtype(kind).itemsize), kind).reshape(shape)


def npz_of(rng, **arrays):
    if rng.random() < 0.5:
        return {"a.npz": mutated_zip(rng, saved(partial(np.savez, **arrays)))}
    name = rng.choice(list(arrays))
    return {"a.npz": saved(partial(np.savez_compressed, **arrays | {name: odd_array(rng, arrays[name])}))}


X, Y = np.linspace(0, 1, 48).reshape(12, 4), np.arange(12) % 3


def npz(rng):
    return npz_of(rng, x=X, y=Y, client=np.array(["ash", "elm"] * 6), group=Y, x_test=X, y_test=Y, group_test=Y)


def npy(rng):
    content = saved(partial(np.save, arr=X if (sound := rng.random() < 0.6) else odd_array(rng, X)))
    return {"a.npy": mutated(rng, content) if sound else content}


def idx(rng):
    files = {}
    for part in ("train", "t10k"):
        files[f"{part}-images-idx3-ubyte"] = struct.pack(">4B3I", 0, 0, 8, 3, 12, 4, 4) + bytes(range(192))
        files[f"{part}-labels-idx1-ubyte"] = struct.pack(">4BI", 0, 0, 8, 1, 12) + bytes(Y.tolist())
    content = files.pop(name := rng.choice(list(files)))
    packed = [gzip.compress(mutated(rng, content), mtime=0), mutated(rng, gzip.compress(content, mtime=0))]
    return files | rng.choice([{name: mutated(rng, content)}, {f"{name}.gz": rng.choice(packed)}])


def cifar(rng):
    files = dict.fromkeys(("train.bin", "test.bin"), (b"\1\2" + bytes(3072)) * 2)
    if rng.random() < 0.3:
        return files | {"train.bin": mutated(rng, files["train.bin"])}
    with tarfile.open(fileobj=(plain := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{'long' * rng.choice([1, 40])}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    content = bytearray(plain.getvalue())
    if rng.random() < 0.7:
        # The first header's size or type, under a right checksum.
        at, new = rng.choice(
            [(124, b"\xff" * 10 + b"\xfe\0"), (124, b"77777777777"), (156, rng.choice("SxL125").encode())]
        )
        content[at : at + len(new)], content[148:156] = new, b" " * 8
        content[148:155] = b"%06o\0" % sum(content[:512])
    packed = gzip.compress(mutated(rng, content) if rng.random() < 0.4 else content, mtime=0)
    return {"cifar-100-binary.tar.gz": mutated(rng, packed) if rng.random() < 0.2 else packed}


def leaf_of(x):
    users = {name: {"x": x, "y": [0, 1, 0]} for name in ("ann", "bob")}
    return json.dumps({"users": list(users), "num_samples": [3, 3], "user_data": users}).encode()


LEAF, LEAF_TEXT = leaf_of(X[:3].tolist()), leaf_of(["to be", "or not", "to see"])
SPEECHES = json.dumps({"Ann": ["To be, or not.", "That is it."], "Bob": "So it is, and so it was."}).encode()


def leaf(rng):
    sound = rng.choice([LEAF, LEAF_TEXT])
    files = {"train/a.json": sound, "test/a.json": sound}
    return files | {rng.choice(list(files)): mutated_json(rng, sound)}


def speeches(rng):
    if rng.random() < 0.6:
        return {"a.json": mutated_json(rng, SPEECHES)}
    return {"ann.txt": mutated(rng, "Où es-tu?\r\nIci.".encode(rng.choice(["utf-8", "utf-16"]))), "bob.txt": b"Here."}


PIXELS = np.arange(64, dtype=np.uint8).reshape(8, 8) % 2 * 255
PICTURE = saved(partial(Image.fromarray(PIXELS).save, format="PNG"))
_MODES = {
    "png": ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"],
    "jpeg": ["L", "RGB", "CMYK"],
    "tiff": ["1", "L", "P", "RGB", "CMYK", "I", "F", "I;16", "YCbCr", "LAB"],
    "bmp": ["1", "P", "RGB"],
    "gif": ["P"],
    "webp": ["RGB", "RGBA"],
    "ppm": ["1", "L", "RGB"],
}


def with_right_checksums(png):
    png, at = bytearray(png), 8
    while at + 12 <= len(png) and (end := at + 8 + int.from_bytes(png[at : at + 4])) + 4 <= len(png):
        png[end : end + 4], at = zlib.crc32(png[at + 4 : end]).to_bytes(4), end + 4
    return bytes(png)


def odd_picture(rng):
    kind, exif = rng.choice(["png", "tiff", *_MODES]), Image.Exif()
    exif[0x0112] = rng.randint(1, 8)
    mode, size = rng.choice(_MODES[kind]), rng.choice([(8, 8)] * 4 + [(1, 1), (3, 300)])
    image = Image.new(mode, size) if mode == "LAB" else Image.fromarray(PIXELS).resize(size, 0).convert(mode)
    options = {"compression": rng.choice(["raw", "tiff_lzw", "packbits"])} if kind == "tiff" else {}
    content = saved(partial(image.save, format=kind, exif=exif.tobytes(), **options))
    content = mutated(rng, content) if rng.random() < 0.85 else content
    return kind, with_right_checksums(content) if kind == "png" else content


CLASSES = {f"{site}/{label}/1.png": PICTURE for site in "ab" for label in ("cat", "dog")}
MASKED = {f"a/{role}/{name}.png": PICTURE for role in ("images", "masks") for name in "12"}


def classes(rng):
    kind, content = odd_picture(rng)
    return CLASSES | {f"a/cat/2.{kind}": content}


def masks(rng):
    (kind, content), (odd, other) = odd_picture(rng), rng.sample(["images", "masks"], 2)
    return MASKED | {f"a/{odd}/3.{kind}": content, f"a/{other}/3.png": PICTURE}


def tree(rng):
    """Sound files under odd names, in odd places."""
    folders = ["train", "test", "val", "Images", "masks", "a", "b", "[x]", "*", "\udce9", "new\nline", ".git", "a.csv"]
    stems = ["a", "b", "a_train", "a_test", "1", "1_mask", "train-images-idx3", "[a]", "\udcff", "~", "?"]
    contents = {"csv": as_text(ROWS).encode(), "png": PICTURE, "json": LEAF, "txt": b"To be.", "npz": b"PK"}
    kinds, files = rng.sample(["csv", "csv", "png", "png", *contents], 2), dict(rng.choice([{}, {}, CLASSES, MASKED]))
    for number in range(rng.randint(1, 6)):
        kind = rng.choice(kinds)
        name = "/".join([*rng.choices(folders, k=rng.randrange(4)), f"{rng.choice(stems)}{number or ''}.{kind}"])
        files[name if name.rpartition("/")[2] != "a.csv" else f"{name}.tsv"] = contents[kind]
    return files


def reads(name, make, **keys):
    def case(rng, folder):
        put(folder, files := make(rng))
        path = folder / next(iter(files)) if name in ("table", "arrays") else folder
        extra = rng.choice([{}, {}, {"client": "town"}, {"categorical": ["age"]}, {"target": "cost"}])
        yield
        loaded = load({"name": name, "path": str(path), **keys, **(extra if name == "table" else {})})
        json.dumps(describe(loaded, partitioned=False), ensure_ascii=False).encode()
        if (fitted := loaded.federation.preprocessing) is not None:
            assert parse_preprocessing(fitted.model_dump_json().encode()) == fitted
            for examples in loaded.federation.tables:
                x, _ = examples.take(np.arange(min(50, len(examples))))
                assert x.isfinite().all() and x.shape[1:] == fitted.row_shape

    return case


def operators(rng, folder):
    put(folder, npz_of(rng, A=np.stack([np.eye(2)] * 3), b=np.ones((3, 2)), x0=np.ones(2), weights=np.ones(3)))
    yield
    fedkeel.run({"rounds": 1, "data": {"name": "affine", "path": str(folder / "a.npz")}})


def drafts(rng, folder):
    put(
        folder / "data",
        rng.choice([tree] * 6 + [delimited] * 3 + [workbook, columnar, npz, leaf, speeches, masks])(rng),
    )
    yield
    fedkeel.init(folder / "data", folder / "out.toml", **({"target": "sick"} if any(folder.rglob("*.csv")) else {}))


def campaign(case, root, may_name=()):
    """`case` writes its files, yields, and then reads them. Gives a count of outcomes, and each kind of failure."""
    outcomes, failures = Counter(), {}
    warnings.simplefilter("ignore")
    for number in range(CASES):
        (folder := root / f"case-{number}").mkdir()
        next(steps := case(random.Random(f"{SEED} {number}"), folder))
        try:
            with one_case(seconds=5):
                next(steps, None)
            outcomes["read"] += 1
        except (Exception, pytest.fail.Exception) as failure:
            # A key's error is about the experiment, and names the key.
            if not isinstance(failure, fedkeel.Error) or not any(
                name in str(failure) for name in (folder.name, "data.", *may_name)
            ):
                places = [
                    f"{f.name}:{f.lineno}" for f in traceback.extract_tb(failure.__traceback__) if "/src/" in f.filename
                ]
                failures.setdefault((type(failure), *places[-1:]), f"{folder} {places[-3:]} {failure!r:.300}")
                continue
            outcomes["refused"] += 1
        shutil.rmtree(folder)
    return outcomes, list(failures.values())


def fuzz(case, root, may_name=()):
    outcomes, failures = capped(partial(campaign, case, root, may_name), seconds=30 + CASES, megabytes=2000)
    print(dict(outcomes))
    assert not failures, "\n".join(failures)
    assert outcomes["refused"], "No damage was noticed."
    return outcomes["read"]


READERS = {
    "delimited": reads("table", delimited, target="sick"),
    "json_lines": reads("table", json_lines, target="sick"),
    "workbook": reads("table", workbook, target="sick"),
    "parquet": reads("table", columnar, target="sick"),
    "arrays": reads("arrays", npz),
    "operators": operators,
    "idx": reads("mnist", idx),
    "cifar": reads("cifar100", cifar),
    "leaf": reads("leaf", leaf),
    "text": reads("text", speeches, length=5),
    "classes": reads("images", classes),
    "masks": reads("images", masks, tile=4),
    "folders": reads("images", tree),
    "init": drafts,
}


@pytest.mark.parametrize("reader", READERS)
def test_data_files(reader, tmp_path):
    # JSON lines are no format of tables. Any other reader must get past its first checks.
    assert fuzz(READERS[reader], tmp_path) or reader == "json_lines"


SOUND = {
    "table": {"a.csv": as_text(ROWS).encode()},
    "arrays": {"a.npz": saved(partial(np.savez, x=X, y=Y))},
    "leaf": {"a.json": LEAF},
    "text": {"a.json": SPEECHES},
    "classes": CLASSES,
    "masks": MASKED,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each kind of data: its experiment's tables, and a run folder."""
    root, found = tmp_path_factory.mktemp("runs"), {}
    for kind, files in SOUND.items():
        put(root / kind, files)
        data = {"name": kind, "path": str(root / kind / ("a.npz" if kind == "arrays" else ""))}
        tables = {"data": data, "model": {"name": "linear"}, "engine": {"kernel": "loop"}} | {
            "table": {"data": table(root / kind, drop=["cost"])},
            "arrays": {"algorithm": {"name": "scaffold"}, "partition": {"name": "iid", "clients": 2}},
            "text": {"data": data | {"length": 5}, "model": {"name": "lstm", "width": 4}},
            "classes": {"data": data | {"name": "images"}},
            "masks": {"data": data | {"name": "images", "tile": 4}, "model": {"name": "unet", "depth": 1, "width": 2}},
        }.get(kind, {})
        with warnings.catch_warnings(action="ignore"):
            train(out=root / f"{kind}-run", rounds=2, **tables)
        found[kind] = tables, root / f"{kind}-run"
    return found


def test_inputs_of_predict(runs, tmp_path):
    makers = {"table": [delimited, delimited, workbook, columnar], "arrays": [npy, npz], "leaf": [leaf, npy]}
    makers |= {"text": [speeches, leaf], "classes": [classes, tree], "masks": [masks]}
    results = {kind: fedkeel.load(folder) for kind, (_, folder) in runs.items()}

    def case(rng, folder):
        kind = rng.choice(["table", *makers])
        put(folder / "in", files := rng.choice(makers[kind])(rng))
        given = folder / "in" / (next(iter(files)) if len(files) == 1 else "")
        if rng.random() < 0.2:
            rows = [dict(zip(HEADER, row, strict=True)) for row in ROWS[:2]]
            sound = {"table": rows, "text": ["To be"], "arrays": X[:2].tolist()}
            given = [odd_value(rng)] if kind not in sound else reshaped(rng, sound[kind])
            given = [given] if isinstance(given, str) else given
        out = folder / ("out" if kind == "masks" else rng.choice(["out.csv", "out.parquet"]))
        yield
        results[kind].predict(given, out=out)

    assert fuzz(case, tmp_path, may_name=["The input", "these rows", "There is no file", "holds no image"])


@pytest.mark.parametrize("use", ["load", "resume"])
def test_run_folders(use, runs, tmp_path):
    def case(rng, folder):
        kind = rng.choice(list(runs) if use == "load" else ["arrays", "table"])
        tables, sound = runs[kind]
        shutil.copytree(sound, run := folder / "run")
        files = sorted(file for file in run.rglob("*.*") if file.suffix not in (".html", "") and file.is_file())
        file = rng.choice(files + [file for file in files if ".json" in file.suffix] * 3)
        content = file.read_bytes()
        if file.suffix == ".jsonl":
            first, _, rest = content.partition(b"\n")
            file.write_bytes(mutated_json(rng, first) + b"\n" + rest)
        else:
            file.write_bytes(mutated_json(rng, content) if file.suffix == ".json" else mutated(rng, content))
        yield
        result = fedkeel.load(run) if use == "load" else train(out=run, rounds=3, resume=True, **tables)
        assert repr(result) and result.records is not None
        result.predict(tables["data"]["path"])

    # Weights that are changed but whole can be told only by what they compute.
    assert fuzz(case, tmp_path, may_name=["are not finite"])
