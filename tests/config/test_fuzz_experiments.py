"""Any text, dict or `--set` gives a checked experiment or an error that names the key, quickly and in little memory.

FEDKEEL_FUZZ=N draws N times as many inputs, and tries a key that several algorithms or sources share with each.
"""

import datetime
import itertools
import math
import os
import tomllib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from capped import capped, one_case
from hypothesis import given, settings
from hypothesis import strategies as st

import fedkeel
from fedkeel.config import catalogue, registry
from fedkeel.config.minimax import GAMES
from fedkeel.config.parse import parse
from fedkeel.config.registry import known_keys
from fedkeel.config.tables import EXAMPLES, assign, read_tables, with_settings
from fedkeel.core.options import keys_of
from fedkeel.data.partitions import PARTITIONS
from fedkeel.problems.constraints import CONSTRAINTS
from fedkeel.runs.opening import open_run
from fedkeel.server.client_settings import Group
from fedkeel.server.graphs import GRAPHS
from fedkeel.server.settings import server_keys
from fedkeel.storage.writer import experiment_text
from support import blobs

TIMES = int(os.environ.get("FEDKEEL_FUZZ", "1"))
BASE = {"rounds": 2, "data": {"name": "arrays", "path": "rows.npz"}}
MADE_HERE = "arrays", "bilinear", "matrix_regression", "strongly_monotone", "synthetic", "two_gaussians"
"""The sources that need neither a download nor files of their own."""

NEEDS = {
    "huggingface": {"data.path": "a", "data.target": "y"},
    "table": {"data.path": "a", "data.target": "y"},
    "synthetic": {"data.clients": 2},
    "matrix_regression": {"data.clients": 2, "data.features": 3},
    "two_gaussians": {"data.rows": 40},
    "resnet": {"model.width": 2},
    "column": {"partition.column": "a"},
    "edges": {"graph.edges": [[0, 1], [1, 2], [2, 3]]},
    "flower": {"engine.sites": ["a"], "data.path": None},
    "fleet": {"clients.per_round": 2},
    "graph": {"algorithm.name": "gossip"},
    "privacy": {"privacy.epsilon": 5.0, "clients.per_round": 3},
    "updates.keep": {"updates.compress": "topk"},
} | {name: {"data.path": "rows.npz"} for name in ("affine", "arrays", "images", "leaf", "text")}


def places():
    """Every key of every table, with the other settings that make room for it."""
    found = [
        (key, NEEDS.get(key, NEEDS.get(key.partition(".")[0], {})))
        for key in (*known_keys(), *registry.tables(), "compare")
    ]
    tables = {"data": catalogue.sources(), "model": catalogue.models(), "algorithm": catalogue.algorithms()}
    tables |= {"aggregator": catalogue.aggregators(), "attack": catalogue.attacks(), "partition": PARTITIONS}
    for table, kinds in (tables | {"graph": GRAPHS, "engine": catalogue.engines(), "game": GAMES}).items():
        found += [(f"{table}.name", {}), (f"{table}.args", {f"{table}.name": "own.py:thing"})]
        for name, kind in kinds.items():
            room = {table: {"name": name}} | NEEDS.get(table, {}) | NEEDS.get(name, {})
            at_server = server_keys(kind) if table == "algorithm" else []
            homes = {key: "server" if key in at_server else table for key in keys_of(kind)}
            found += [(f"{home}.{key}", room) for key, home in homes.items()]
    own = {"game": {"name": "own.py:thing", "start": [0.0]}}
    found += [(f"game.{key}", own) for key in ("start", "adversary", "solution")] + [("rates.*", {})]
    found += [(f"clients.groups[].{key}", {"clients.groups": [{"ids": [0], "lr": 0.1}]}) for key in keys_of(Group)]
    for name, kind in CONSTRAINTS.items():
        room = {"constraints": [{"name": name} | ({"upper": 1.0} if name == "box" else {})]}
        found += [(f"constraints[].{key}", room) for key in keys_of(kind)]
    return found


PLACES = places()
EXTREMES = [0, 1, 10**9, 10**12, 5e-324, 1e-300, 1 - 1e-16, 1e30, 1e308, -1e308, [], [10**9], [1e308], ["0"], "", "["]
ODD = [
    *(True, -1, 2**63, 10**400, 10**5000, math.nan, math.inf, -0.0, 1j, b"\xff", {1, 2}, object(), Path("a\0")),
    *("a\0b", "a\0.py:b", "~nobody at all/a", "~nobody at all/a.py:b", "a" * 5000, "\ud800", "\u202e\U0001f4a5", "१"),
    *("a.py", "a.py:", ".py:", "own.py:thing", "python", "python:", datetime.date.min, datetime.time()),
    *(np.arange(3), np.float32("nan"), np.int64(2), np.bool_(True), np.str_("a"), {10**5000: 1}, {None: None}, [None]),
]
# By position, because hypothesis describes its strategies, and Python refuses to print 10**5000.
KNOWN = st.integers(0, len(EXTREMES + ODD) - 1).map(lambda position: (EXTREMES + ODD)[position])
VALUES = KNOWN | st.recursive(
    KNOWN | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "a", ""]), inner),
    max_leaves=4,
)


@pytest.fixture(autouse=True)
def in_a_folder_with_rows(tmp_path, monkeypatch):
    x, y = (np.concatenate(part) for part in zip(*blobs([12] * 4, shape=(4, 4), classes=2), strict=True))
    np.savez(tmp_path / "rows.npz", x=x, y=y, client=np.arange(48) % 4)
    (tmp_path / "own.py").write_text("def thing(**arguments):\n    return 0\n")
    monkeypatch.chdir(tmp_path)


def experiment_with(key, room, value):
    values = read_tables(BASE).values
    for other, setting in read_tables({"room": room}).values["room"].items():
        assign(values, other, setting)
    if room.get("data.path", "") is None:
        del values["data"]["path"]
    listed, _, inner = key.partition("[].")
    if inner:
        assign(values, listed, [room[listed][0] | {inner: value}])
    else:
        assign(values, key, value)
    return values


def check(tables):
    """An experiment that is taken can be written down, and then reads the same."""
    experiment = parse(tables)
    written = experiment_text(experiment.table()).encode()
    again = parse(read_tables(tomllib.loads(written.decode())))
    assert experiment_text(again.table()).encode() == written


def try_key(key, room, value):
    try:
        with one_case():
            check(read_tables(experiment_with(key, room, value)))
    except fedkeel.Error as refusal:
        names = {key.partition(".")[0].removesuffix("[]"), key.rpartition(".")[2], "own.py", "TOML can hold"}
        assert any(name in str(refusal) for name in names) or key == "data", (key, str(refusal))


@pytest.mark.parametrize("count", [100, pytest.param(800, marks=pytest.mark.slow)])
def test_any_value_for_any_key(count):
    @settings(max_examples=count * TIMES)
    @given(st.sampled_from(PLACES), VALUES.map(lambda value: lambda: value))
    def fuzz(place, value):
        try_key(*place, value())

    capped(fuzz, seconds=60 * TIMES)


@pytest.mark.slow
def test_each_odd_value_for_each_key():
    cases = list(itertools.product(PLACES, ODD))
    capped(lambda: [try_key(*place, value) for place, value in cases[:: 1 if TIMES > 1 else 11]], seconds=120)


MARKS = [*"[]{}=.,\"'\n#\0\\", "[[", '"""', "nan", "-inf", "true", "1e999", "1979-05-27", r'"\u0000"', '"~no one"']
LONG = ["0x" + "f" * 5000, "9" * 5000, "[" * 3000, "{a=" * 3000, "a." * 3000]
PIECES = st.text(max_size=3) | st.sampled_from([*MARKS, *LONG, *registry.tables(), "name", "path", "a.py:b"])


@pytest.mark.parametrize("count", [25, pytest.param(200, marks=pytest.mark.slow)])
def test_damaged_files_and_any_setting(count):
    files = sorted(EXAMPLES.glob("*.toml"))

    @settings(max_examples=count * TIMES)
    @given(st.sampled_from(files), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), PIECES), max_size=3))
    def damaged(file, edits):
        text = tomli_w.dumps(tomllib.loads(file.read_text("utf-8")))
        for where, length, piece in edits:
            text = text[: (at := int(where * len(text)))] + piece + text[at + length :]
        Path("damaged.toml").write_text(text, "utf-8")
        with suppress(fedkeel.Error), one_case():
            check(read_tables("damaged.toml"))

    words = st.lists(PIECES, max_size=3).map("".join)

    @settings(max_examples=count * TIMES)
    @given(st.lists(st.tuples(st.sampled_from([key for key, _ in PLACES]) | words, words), max_size=3), words)
    def typed(pairs, path):
        with suppress(fedkeel.Error), one_case():
            check(with_settings(read_tables(BASE), map("=".join, pairs)))
        with suppress(fedkeel.Error), one_case():
            read_tables(f"absent {path}")

    capped(lambda: (damaged(), typed()), seconds=60 * TIMES)


@pytest.mark.slow
@pytest.mark.parametrize("table", ["", *registry.tables()])
def test_extreme_values_get_through_set_up_and_a_round_or_are_refused(table):
    def sweep():
        tried, failures = set(), []
        for key, room in PLACES:
            kind = key, room.get(table, {}).get("name") if table in ("algorithm", "data") and TIMES > 1 else None
            if key.rpartition(".")[0].partition(".")[0].removesuffix("[]") != table or kind in tried:
                continue
            tried.add(kind)
            for value in EXTREMES:
                values = experiment_with(key, room, value)
                try:
                    with suppress(fedkeel.Error), one_case():
                        first_round(values, trains=not isinstance(value, int) or value < 2)
                except (Exception, pytest.fail.Exception) as failure:
                    failures.append(f"{key} = {value!r} with {room}: {failure!r}")
        return failures

    failures = capped(sweep, seconds=120, megabytes=1500)
    assert not failures, "\n".join(failures)


def first_round(values, trains):
    """A large count may be a long job that was asked for, so that is only set up."""
    tables = read_tables(values)
    experiment = parse(tables)
    if experiment.data.name in MADE_HERE and experiment.engine.name == "local":
        with open_run(tables, None, False) as run:
            if trains:
                next(run.rounds(), None)
            run.finish()


def shared_lists(depth):
    value = [0]
    for _ in range(depth):
        value = [value] * 10
    return value


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: read_tables("a\0"), "The experiment cannot be the path"),
        (lambda: read_tables("a" * 5000), "The experiment cannot be the path"),
        (lambda: read_tables(written("a." * 400_000 + "a = 1")), "nested more than 16"),
        (lambda: read_tables(written("[" + "'a' . " * 150_000 + "a]")), "nested more than 16"),
        (lambda: read_tables(written("seed = 0x" + "f" * 5000)), "seed has an integer of more than 64 bits"),
        (lambda: read_tables({"model": {"name": "\ud800"}}), "model.name has .* UTF-8"),
        (lambda: typed("data.path=~no one/a"), "data.path cannot be the path"),
        (lambda: typed("rounds=1\nseed=2"), "rounds should be a valid integer"),
        (lambda: typed("model.name=net.py"), 'model.name = "net.py" should name a file and something in it'),
        (lambda: parsed(data={"name": "arrays", "path": "a\0"}), "data.path cannot be the path"),
        (lambda: parsed(model={"loss": "a\0.py:f"}), "model.loss cannot be the path"),
        (lambda: parsed(model={"name": np.arange(2)}), "model.name cannot be"),
        (lambda: parsed(engine={"state_memory_mb": 1e308}), "engine.state_memory_mb should be less"),
        (lambda: parsed(data={"name": "two_gaussians", "separation": 1e308}), "data.separation should be less"),
        (lambda: parsed(data={"name": "bilinear"}, partition={}), "partition would be ignored"),
        (
            lambda: parsed(horizon=10**9, clients={"per_round": 2}, privacy={"epsilon": 1, "at": "client"}),
            "privacy.noise is required",
        ),
        pytest.param(lambda: read_tables({"compare": shared_lists(12)}), "1,000,000 values", marks=pytest.mark.slow),
    ],
)
def test_what_once_crashed_or_hung(attempt, message):
    def refused():
        with pytest.raises(fedkeel.Error, match=message):
            attempt()

    capped(refused, seconds=10, megabytes=300)


def written(text):
    Path("written.toml").write_text(text)
    return "written.toml"


def typed(*pairs):
    return parse(with_settings(read_tables(BASE), pairs))


def parsed(**tables):
    return parse(read_tables(BASE | tables))


def test_removing_a_key_does_not_turn_its_table_on():
    experiment = typed("early_stopping.patience=", "privacy.clip=")
    assert experiment.early_stopping is None and not experiment.plugins


def test_a_deployment_that_is_typed_is_found_from_the_shell(tmp_path):
    assert with_settings(read_tables("digits"), ["engine.deployment=a"]).values["engine"] == {
        "deployment": str(tmp_path.resolve() / "a")
    }
