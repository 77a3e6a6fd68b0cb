"""The commands of `fedkeel deploy` with which a party sees and decides what leaves a site."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fedkeel.cli.arguments import JsonOption, SettingsOption
from fedkeel.cli.deploy import DataOption, SiteArgument, TestDataOption, file_errors
from fedkeel.cli.output import print_aligned
from fedkeel.core.phrases import counted, quoted
from fedkeel.core.terminal import harmless
from fedkeel.errors import Error

if TYPE_CHECKING:
    from fedkeel.transports.sites.approval import Application

app = typer.Typer()

_TOPICS = {
    "survey": "Before a run, a summary of the rows",
    "detail": "Before a run, counts of categories and labels",
    "ready": "Before the first round, what setting up needs to know of the training rows",
    "train": "In each round, the result of training",
    "mix": "In each round, the weight given to each peer's model",
    "score": "At each evaluation, sums over the rows that are scored",
    "final": "At the end, sums and histograms for the final scores",
    "unmask": "After a secure sum under a quorum, the keys with which its masks are taken off the sum",
    "conclude": "At the end, word that the model is saved here, and this site's own model if the run collects it",
}


def _say(line: str = "") -> None:
    print(harmless(line))


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@app.command()
def dry_run(
    folder: SiteArgument,
    data: DataOption = None,
    test_data: TestDataOption = None,
    settings: SettingsOption = None,
    as_json: JsonOption = False,
) -> None:
    """At a site: show all that would leave it, and what it would refuse. Nothing is sent, and no budget is spent.

    DIR is the site's folder. --set stands for a change that the coordinator makes.
    """
    from fedkeel.config.tables import read_tables, with_settings
    from fedkeel.deployment import dry_run
    from fedkeel.deployment.folders import SiteFolder
    from fedkeel.deployment.node import own_files
    from fedkeel.transports.sites.held_code import read_hashes

    site = SiteFolder(folder)
    with file_errors():
        name = site.settings["name"]
        tables = read_tables(site.experiment)
        hashes = read_hashes(site.code_hashes) if site.code_hashes.exists() else None
        own = dry_run.Site(name, tables, own_files(tables, data, test_data), site.runs, site.limits, hashes)
        found = dry_run.dry_run(own, with_settings(tables, settings or ()))
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        _print_dry_run(found)
    if found["refused"] or found["stopped"]:
        raise typer.Exit(2)


def _print_dry_run(found: dict[str, Any]) -> None:
    _say(f"What would leave {found['site']} in a run of {counted(found['rounds'], 'round')}. Nothing was sent.")
    for sent in found["sent"]:
        title = _TOPICS.get(sent["topic"], sent["topic"].capitalize())
        title = "Only if the coordinator runs fedkeel data, further counts" if sent["command"] == "data" else title
        title = "Once a session, a signed public key for secure sums" if sent["summary"].get("new_key") else title
        topic = " ".join(filter(None, (sent["topic"], sent["step"])))
        print(f"\n{title} ({topic}, {counted(sent['bytes'], 'byte')})")
        rows = dict(_summary_rows(sent["summary"])) | {name: _tensor(each) for name, each in sent["tensors"].items()}
        rows |= {place: f"{rows[place]}  {remark}" for place, remark in sent["remarks"].items()}
        if rows:
            print_aligned(rows)
        else:
            print("  No numbers.")
    refused = [f"{each['reason']}: {each['why'].removesuffix('.')}." for each in found["refused"]]
    stopped = [found["stopped"]] if found["stopped"] else []
    for title, lines in (
        ("It would refuse to go on. Only the reason's name would leave", refused),
        ("The run would stop here", stopped),
        ("Only in this site's own log", found["log"]),
        ("Notes", found["notes"]),
    ):
        if lines:
            print(f"\n{title}")
        for line in lines:
            _say(f"  {line}")
    if any(tensor["masked"] for sent in found["sent"] for tensor in sent["tensors"].values()):
        print("\nThe coordinator can read whatever is not marked MASKED.")
    if not refused and not stopped:
        print("\nThis site's policy refuses none of it.")


def _summary_rows(summary: Mapping[str, Any], place: str = "") -> Iterator[tuple[str, str]]:
    """A row for each innermost table."""
    for name, value in summary.items():
        if isinstance(value, dict) and any(isinstance(item, dict) for item in value.values()):
            yield from _summary_rows(value, f"{place}{name}.")
        else:
            yield f"{place}{name}", _text(value)


def _tensor(tensor: Mapping[str, Any]) -> str:
    if tensor["masked"]:
        return f"MASKED, so that only the sum over sites shows: {counted(tensor['bytes'], 'byte')}"
    if tensor["values"] is not None:
        return ", ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in tensor["values"])
    return f"{tensor['type']} of shape {tensor['shape']}, {counted(tensor['bytes'], 'byte')}"


@app.command()
def approve(
    folder: SiteArgument,
    id: Annotated[str | None, typer.Argument(metavar="[ID]", hidden=True)] = None,
) -> None:
    """At a site: list the runs that wait for approval, or approve one.

    DIR is the site's folder, and ID is from that list.
    """
    from fedkeel.deployment.folders import SiteFolder
    from fedkeel.transports.sites.approval import Approvals

    if id is not None:
        _decide(folder, id, "approved")
        return
    site = SiteFolder(folder)
    limits = site.limits
    with file_errors():
        waiting = [each for each in Approvals(site.records).read() if each.status == "waiting"]
    for application in waiting:
        _print_application(application)
    if waiting:
        print(f"Answer with: fedkeel deploy approve {folder} ID, or fedkeel deploy decline {folder} ID")
    else:
        print("No run is waiting." + ("" if limits.approve_runs else " None will, without approve_runs in site.toml."))


@app.command()
def decline(folder: SiteArgument, id: Annotated[str, typer.Argument(metavar="ID", hidden=True)]) -> None:
    """At a site: decline a run that waits, or withdraw its approval.

    DIR is the site's folder, and ID is from `fedkeel deploy approve` or the audit log.
    """
    _decide(folder, id, "declined")


def _decide(folder: Path, id: str, status: Literal["approved", "declined"]) -> None:
    from fedkeel.deployment.folders import SiteFolder
    from fedkeel.transports.sites.approval import Approvals

    site = SiteFolder(folder)
    name = site.settings["name"]
    with file_errors():
        decided = Approvals(site.records).decide(id, status)
    _say(f"{name} has {status} run {decided.run} with the settings of {id}.")


def _print_application(application: "Application") -> None:
    from fedkeel.config.tables import flatten

    sender = application.sender
    _say(f"ID {application.id}: fedkeel {application.command}, as run {application.run}")
    _say(f"Asked for by {sender.account} on {sender.host} at {application.time}, with the key {application.key}.")
    print("Its settings")
    print_aligned({key: _text(value) for key, value in flatten(application.settings).items()})
    if application.code:
        print("The code that it runs here")
        print_aligned(application.code)
    if changes := application.changes:
        print("It differs from this site's experiment.toml in")
        shown = {key: ["unset" if value is None else _text(value) for value in pair] for key, pair in changes.items()}
        print_aligned({key: f"{theirs}, and here {ours}" for key, (ours, theirs) in shown.items()})
    else:
        print("They are those of this site's experiment.toml.")
    print()


@app.command()
def audit(
    folder: SiteArgument,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Show only this run's entries.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole entries, one on each line.")] = False,
) -> None:
    """At any party: show its audit log, and check that no entry has been changed.

    DIR is the party's folder, or a copy of a log.
    """
    from fedkeel.deployment.folders import party_at
    from fedkeel.transports.sites.audit_log import entries

    path = folder if folder.is_file() else party_at(folder).audit_log
    if not path.exists():
        raise Error(f"There is no {path}. A site begins it at its first start, and a coordinator with its first run.")
    count = 0
    last = None
    runs: dict[str, None] = {}
    with file_errors():
        for entry in entries(path):
            if "hash" in entry:
                count += 1
                last = entry["hash"]
            if entry.get("run"):
                runs[entry["run"]] = None
            if run in (None, entry.get("run")):
                _say(json.dumps(entry) if as_json else _entry_in_words(entry))
    if run is not None and run not in runs:
        from fedkeel.core.options import nearest

        latest = f" The latest is {next(reversed(runs))}." if runs else " It has no runs yet."
        raise Error(f"{path} has no run {quoted(run)}.{nearest(run, runs) or latest}")
    if not as_json:
        print(f"\nThe hashes of {counted(count, 'line')} form an unbroken chain. The last is {last}.")


def _entry_in_words(entry: Mapping[str, Any]) -> str:
    if entry["event"] == "torn":
        return f"Line {entry['line']} was cut short, as by a kill."
    phrases = {
        "command": "fedkeel {}",
        "id": "ID {}",
        "run": "run {}",
        "site": "site {}",
        "topic": "{}",
        "round": "round {}",
        "bytes": "{} bytes",
        "account": "by {}",
        "host": "on {}",
        "key": "key {}",
        "count": "{} times",
        "reason": "{}",
        "why": "{}",
    }
    facts = [phrase.format(entry[key]) for key, phrase in phrases.items() if entry.get(key) is not None]
    return f"{entry['time']}  {entry['event']:<9}  {', '.join(facts)}"
