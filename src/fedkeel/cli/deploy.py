"""`fedkeel deploy`: the same experiment across real sites."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedkeel.cli.arguments import ExperimentArgument, SettingsOption, read_experiment, read_names
from fedkeel.errors import Error

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run an experiment across real sites, on Flower.")

SiteArgument = Annotated[Path, typer.Argument(metavar="DIR", hidden=True)]
DataOption = Annotated[Path | None, typer.Option(metavar="FILES", help="A file, a folder, or a pattern in quotes.")]
TestDataOption = Annotated[
    Path | None, typer.Option(metavar="FILES", help="The site's test set. By default some rows are held out.")
]


@contextmanager
def _as_a_party() -> Iterator[None]:
    """With a log on stderr, and an orderly end when the system asks for one."""
    from fedkeel.deployment.logs import FORMAT

    handler, logger = logging.StreamHandler(), logging.getLogger("fedkeel")
    handler.setFormatter(FORMAT)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit(0)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        with file_errors():
            yield
    finally:
        signal.signal(signal.SIGTERM, before)
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise Error(f"Cannot use {failure.filename or 'a file'}: {failure.strerror or failure}.") from None


@app.command()
def write(
    experiment: ExperimentArgument,
    host: Annotated[
        str, typer.Option(metavar="NAME", help="The name or address by which sites reach the coordinator.")
    ],
    port: Annotated[
        int, typer.Option(metavar="N", min=1, max=65534, help="Its one open port. The next is used on loopback.")
    ] = 8443,
    sites: Annotated[str | None, typer.Option(metavar="A,B,C", help="By default the experiment's clients.")] = None,
    settings: SettingsOption = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")] = Path("deployment"),
    authority: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate of your own authority, which sites will trust.")
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The host's certificate from it, with any intermediate ones.")
    ] = None,
    key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="That certificate's key. Without these three, fedkeel makes them."),
    ] = None,
) -> None:
    """Write a folder for the coordinator and one for each site.

    EXPERIMENT is a TOML file, a run folder, or a bundled example's name.
    """
    from fedkeel.deployment.bundle import write_deployment
    from fedkeel.transports.sites.bundle import bundle_for_sites

    own = (authority, certificate, key) if authority and certificate and key else None
    if own is None and (authority or certificate or key):
        raise Error("Give all of --authority, --certificate and --key, or none.")
    bundle = bundle_for_sites(read_experiment(experiment, settings), read_names(sites))
    with file_errors():
        write_deployment(bundle, out, host, port, port + 1, own)
    print(
        f"Wrote {out / 'coordinator'}, and in {out / 'sites'} a folder to send to each of: {', '.join(bundle.sites)}."
    )
    print("The README.txt in each has that party's commands.")


@app.command()
def key(folder: SiteArgument) -> None:
    """At a site: make its key.

    DIR is the site's folder.
    """
    from fedkeel.deployment.folders import SiteFolder
    from fedkeel.deployment.programs import require_flower

    require_flower()
    from fedkeel.deployment.fingerprints import own_fingerprint
    from fedkeel.deployment.keys import make_key

    with file_errors():
        print(f"Send the coordinator {make_key(SiteFolder(folder))}, and keep site.key to yourself.")
        print(f"Its fingerprint: {own_fingerprint(SiteFolder(folder))}")


@app.command()
def fingerprint(folder: SiteArgument) -> None:
    """Print the fingerprints of a party's keys, to compare by telephone.

    DIR is a site's folder or the coordinator's.
    """
    from fedkeel.deployment.fingerprints import fingerprints
    from fedkeel.deployment.folders import party_at

    with file_errors():
        found = fingerprints(party_at(folder))
    width = max(len(what) for what, _ in found)
    for what, digits in found:
        print(f"{what:{width}}  {digits}")


@app.command()
def site(folder: SiteArgument, data: DataOption = None, test_data: TestDataOption = None) -> None:
    """At a site: answer the coordinator from its own files, until stopped.

    DIR is the site's folder.
    """
    from fedkeel.deployment.folders import SiteFolder
    from fedkeel.deployment.node import join

    with _as_a_party():
        join(SiteFolder(folder), data, test_data)


@app.command()
def serve(folder: Annotated[Path, typer.Argument(metavar="DIR", hidden=True)]) -> None:
    """At the coordinator: let the sites connect, until stopped.

    DIR is the coordinator's folder. While this runs, `fedkeel run` trains.
    """
    from fedkeel.deployment import service
    from fedkeel.deployment.folders import CoordinatorFolder

    with _as_a_party():
        service.serve(CoordinatorFolder(folder))


@app.command()
def unit(
    folder: SiteArgument,
    data: Annotated[Path | None, typer.Option(metavar="FILES", help="At a site: as for fedkeel deploy site.")] = None,
    test_data: Annotated[Path | None, typer.Option(metavar="FILES", help="Likewise.")] = None,
) -> None:
    """Print a systemd unit that keeps a site, or the coordinator's service, running.

    DIR is a site's folder or the coordinator's, where it will stay.
    """
    from fedkeel.config.tables import read_tables
    from fedkeel.deployment.folders import SiteFolder, party_at
    from fedkeel.deployment.node import own_files
    from fedkeel.deployment.units import unit_for

    with file_errors():
        party = party_at(folder)
        if not isinstance(party, SiteFolder) and (data or test_data):
            raise Error("--data and --test-data are for a site, and this is the coordinator's folder.")
        files = own_files(read_tables(party.experiment), data, test_data) if isinstance(party, SiteFolder) else {}
        print(unit_for(party, files))


@app.command()
def rehearse(
    experiment: ExperimentArgument,
    settings: SettingsOption = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")] = Path("rehearsal"),
    min_rows: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10**9, help="Every site's min_rows. By default 10.")
    ] = None,
) -> None:
    """Run every party on this machine's loopback, and compare the result with a simulation's.

    EXPERIMENT is a TOML file, a run folder, or a bundled example's name.
    """
    from fedkeel.deployment.comparison import largest_difference, rows_as_agreed, simulate
    from fedkeel.deployment.rehearsal import Rehearsal
    from fedkeel.runs.result import load_result
    from fedkeel.storage.folder import RunFolder
    from fedkeel.transports.sites.bundle import bundle_for_sites

    tables = read_experiment(experiment, settings)
    with file_errors():
        rehearsal = Rehearsal(bundle := bundle_for_sites(tables), out, min_rows)
        # First, since it finds in seconds what is wrong with the experiment or its files.
        simulated = simulate(tables)
        print(f"Starting the coordinator and {len(bundle.sites)} sites. Their logs: {rehearsal.logs}", file=sys.stderr)
        with rehearsal.everyone():
            if status := rehearsal.train(out / "run"):
                raise typer.Exit(status)
    for plugin in bundle.experiment.plugins.values():
        if plugin.unlike_simulation:
            print(f"{plugin.unlike_simulation}, so it cannot be compared with a simulation.")
            return
    if (rows := rows_as_agreed(bundle, RunFolder(out / "run"))) is not None:
        print("The sites withheld rare values, so the simulation is given the preprocessing on which they agreed.")
        simulated = simulate(tables, rows)
    if (gap := largest_difference(load_result(out / "run", None), simulated)) is not None:
        print(f"The largest difference from the simulated model's numbers is {gap:.2g}.")
