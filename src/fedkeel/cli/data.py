"""`fedkeel data`."""

import json
from collections import Counter
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedkeel.config.tables import Tables
from fedkeel.core.phrases import counted, some
from fedkeel.core.terminal import harmless
from fedkeel.data.anomalies import Anomaly, varied_first
from fedkeel.factory.setup import describe_data

_MOST_CLIENTS, _MOST_MESSAGES, _BAR_WIDTH = 40, 25, 30
# Each label has a character as well as a colour, for logs and for those who do not see the colours.
_MARKS = "#=o+x*%@&~"
_COLOURS = ("blue", "dark_orange", "green", "red", "magenta", "cyan", "yellow", "purple", "hot_pink", "dark_cyan")
_SPLITS = "train", "validation", "test"
_OTHER = (".", "grey50")


def show_data(tables: Tables, as_json: bool) -> None:
    found = describe_data(tables)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    clients, totals = found["clients"], Counter[str]()
    for client in clients:
        totals.update(client["labels"] or {})
    drawn = {label for label, _ in totals.most_common(len(_MARKS))}
    labels = [label for label in found["labels"] or () if label in drawn]
    looks = dict(zip(labels, zip(_MARKS, _COLOURS, strict=True), strict=False))
    shared = f", and {found['shared_test_rows']:,} test rows that all share" if found["shared_test_rows"] else ""
    rows = sum(client[f"{name}_rows"] or 0 for client in clients for name in _SPLITS)
    if "not_checked" in found:
        told = f", with {counted(rows, 'training row')}" if rows else ""
        console.print(f"From the summaries of {counted(len(clients), 'site')}{told}.\n")
    else:
        console.print(f"{counted(rows, 'row')} at {counted(len(clients), 'client')}{shared}.\n")
    console.print(_table(clients[:_MOST_CLIENTS], looks))
    if len(clients) > _MOST_CLIENTS:
        console.print(f"and {len(clients) - _MOST_CLIENTS:,} more clients, which --json lists.")
    if looks:
        console.print(_legend(totals, looks))
    _print_list(console, "Missing values", [_missing(client) for client in clients if client["missing"]])
    _print_list(console, "Notes", found["notes"])
    _print_list(console, "Warnings", varied_first([Anomaly(**warning) for warning in found["warnings"]]))
    if not found["warnings"]:
        console.print(f"\n{_verdict(found)}")
    _print_list(console, "Not checked", found.get("not_checked", []))


def _verdict(found: dict[str, Any]) -> str:
    """Where there is no warning."""
    if "not_checked" not in found:
        return "Nothing looks wrong."
    if found["columns"] is None:
        return "The sites' rows have the same form. Their values are withheld, so those could not be checked."
    return "Nothing looks wrong in what could be checked."


def _table(clients: list[dict[str, Any]], looks: dict[str, tuple[str, str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    splits = [name for name in _SPLITS if any(client[f"{name}_rows"] for client in clients)]
    table.add_column("client", overflow="fold", max_width=30)
    for name in (*splits, "missing", *["labels"] * bool(looks)):
        table.add_column(name, justify="right")
    has_target = clients[0]["target"] is not None
    table.add_column("label mix" if looks else "target: mean, deviation" * has_target, no_wrap=True)
    for client in clients:
        missing = None if client["missing"] is None else sum(client["missing"].values())
        counts = [*(client[f"{name}_rows"] for name in splits), missing]
        counts += [len(client["labels"])] if looks else []
        moments = "{mean:.4g}, {deviation:.3g}".format(**client["target"]) if has_target else ""
        last = _bar(client["labels"], looks) if looks else moments
        cells = ["unknown" if count is None else f"{count:,}" for count in counts]
        table.add_row(Text(harmless(client["id"])), *cells, last)
    return table


def _bar(counts: dict[str, int], looks: dict[str, tuple[str, str]]) -> Text:
    bar = Text()
    total = max(1, sum(counts.values()))
    so_far = 0
    for label, (mark, colour) in looks.items():
        so_far += counts.get(label, 0)
        bar.append(mark * (round(_BAR_WIDTH * so_far / total) - len(bar)), colour)
    return bar.append(_OTHER[0] * (_BAR_WIDTH - len(bar)), _OTHER[1])


def _legend(totals: Counter[str], looks: dict[str, tuple[str, str]]) -> Text:
    entries = [(look, harmless(label) if label != " " else "space", totals[label]) for label, look in looks.items()]
    if rest := len(totals) - len(looks):
        entries.append((_OTHER, counted(rest, "other"), totals.total() - sum(totals[label] for label in looks)))
    parts = (
        Text.assemble((mark * 2, colour), f" {name} {n / totals.total():.0%}") for (mark, colour), name, n in entries
    )
    return Text("\nLabels:  ") + Text("   ").join(parts)


def _missing(client: dict[str, Any]) -> str:
    ranked = Counter(client["missing"]).most_common()
    return f"{client['id']}: {some((f'{column} {count:,}' for column, count in ranked), 8)}"


def _print_list(console: Console, title: str, lines: list[str]) -> None:
    if lines:
        console.print(f"\n{title}", style="bold")
    for line in lines[:_MOST_MESSAGES]:
        console.print(f"  {harmless(line)}", soft_wrap=True)
    if len(lines) > _MOST_MESSAGES:
        console.print(f"  and {len(lines) - _MOST_MESSAGES:,} more, which --json lists.")
