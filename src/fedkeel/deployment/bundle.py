"""Writing a folder for the coordinator and one for each site."""

import ipaddress
import re
from functools import partial
from pathlib import Path

import tomli_w

import fedkeel
from fedkeel.core import file_names
from fedkeel.core.atomic_files import write_tensors
from fedkeel.core.sources import sources_of
from fedkeel.deployment import data_protection, signing, texts
from fedkeel.deployment.certificates import new_certificates, read_certificates
from fedkeel.deployment.folders import CoordinatorFolder, SiteFolder
from fedkeel.deployment.programs import LOOPBACK, DeploymentError, require_flower
from fedkeel.factory.warm_start import preprocessing_to_keep
from fedkeel.models.starting_weights import MODEL_FILE, PREPROCESSING_FILE
from fedkeel.storage.folder import RunFolder
from fedkeel.storage.writer import RunWriter, experiment_text
from fedkeel.transports.sites import limits
from fedkeel.transports.sites.bundle import SiteBundle
from fedkeel.transports.sites.run_config import AT_THE_COORDINATOR, map_references, references_in

_START = "start"
_HOST_NAME = r"(?=.{1,253}$)([a-z\d]([a-z\d-]*[a-z\d])?\.)*[a-z]([a-z\d-]*[a-z\d])?"


def _check_folder_names(sites: list[str]) -> None:
    """Each site's name becomes that of a folder and of a key's file, which must survive a copy to any system."""
    advice = "Rename the site in --sites, or in the data."
    for site in sites:
        if reason := file_names.obstacle(site):
            raise DeploymentError(f"The site {site!r} cannot have a folder: {reason}. {advice}")
    if clash := file_names.first_clash(sites):
        names = f"{clash[0]!r} and {clash[1]!r}"
        raise DeploymentError(f"The sites {names} would share a folder on macOS or Windows. {advice}")


def _addresses(host: str, port: int) -> tuple[str, str]:
    """Where the proxy listens, and where sites find it."""
    if re.fullmatch(_HOST_NAME, host, re.IGNORECASE | re.ASCII):
        return f"{LOOPBACK}:{port}" if host.lower() == "localhost" else str(port), f"{host}:{port}"
    try:
        # The scope of an IPv6 address may be any text, and means nothing on another machine.
        if "%" in host or (address := ipaddress.ip_address(host)).is_unspecified:
            raise ValueError
    except ValueError:
        raise DeploymentError(f"--host should be a host's name or IP address, without a port, not {host!r}.") from None
    place = f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"
    return place if address.is_loopback else f"[::]:{port}" if address.version == 6 else str(port), place


def write_deployment(
    bundle: SiteBundle, out: Path, host: str, port: int, link_port: int, own: tuple[Path, Path, Path] | None = None
) -> tuple[CoordinatorFolder, dict[str, SiteFolder]]:
    """`own` are the files of the consortium's authority, certificate and key, if fedkeel is not to make them."""
    require_flower()

    if not RunFolder(out).is_empty:
        raise DeploymentError(f"{out} is not empty, and its keys may be in use. Choose a new folder.")
    (listen, address), experiment = _addresses(host, port), bundle.experiment
    _check_folder_names(bundle.sites)
    sources = sources_of(references_in(bundle.tables))
    RunWriter(out).check_code(sources)
    start = experiment.start
    weights = None if start is None else start.tensors
    is_kept = preprocessing_to_keep(experiment) is not None
    certificates = new_certificates(host) if own is None else read_certificates(*own, host)
    hub = CoordinatorFolder(out / "coordinator")
    sites = {name: SiteFolder(out / "sites" / file_names.on_disk(name)) for name in bundle.sites}
    for party in (hub, *sites.values()):
        # The coordinator's has its key and, by default, its runs. A site's has nothing private yet.
        party.path.mkdir(0o700 if party is hub else 0o777, parents=True)
        copies = RunWriter(party.path).keep_code(sources)
        tables = map_references(bundle.tables.values, partial(_copied, copies=copies))
        if start is not None and weights is not None:
            write_tensors(party.path / _START / MODEL_FILE, weights)
            tables["model"]["weights"] = _START if start.is_folder else f"{_START}/{MODEL_FILE}"
            # It tells of an earlier run's rows, so a site gets it only if it is to use it.
            if start.preprocessing is not None and (party is hub or is_kept):
                (party.path / _START / PREPROCESSING_FILE).write_bytes(start.preprocessing)
        if party is not hub and "public_rows" in tables.get("server", {}):
            tables["server"]["public_rows"] = AT_THE_COORDINATOR
        party.experiment.write_text(experiment_text(tables), "utf-8")
        certificates.write_authorities(party.authority)

    certificates.write_server(hub.certificate, hub.key)
    hub.keys.mkdir()
    facts = {"version": fedkeel.__version__, "host": host, "port": port, "coordinator": address}
    is_secure = bundle.tables.values.get("updates", {}).get("secure", False)
    files = {
        hub.proxy: texts.PROXY.format(listen=listen, link_port=link_port),
        hub.path / hub.file: tomli_w.dumps({"link_port": link_port, "host": host}),
        hub.path / "README.txt": texts.COORDINATOR.format(
            sites=", ".join(sites),
            roster=texts.SEND_THE_ROSTER if is_secure else "",
            expiry=certificates.expiry.date(),
            **facts,
        ),
    }
    data = " --data FILES" if hasattr(experiment.data, "path") else ""
    for name, site in sites.items():
        files[site.path / site.file] = tomli_w.dumps({"name": name, "coordinator": address}) + limits.TEMPLATE
        files[site.path / data_protection.FILE] = data_protection.page_for(experiment)
        files[site.path / "README.txt"] = texts.SITE.format(
            kept_for_good=limits.KEPT_FOR_GOOD,
            name=name,
            data=data,
            roster=texts.GET_THE_ROSTER if is_secure else "",
            **facts,
        )
    for path, text in files.items():
        path.write_text(text, "utf-8")
    signing.write_signing_key(hub, sites.values())
    for site in sites.values():
        signing.hold_code(site)
    return hub, sites


def _copied(reference: str, copies: dict[str, str]) -> str:
    file, _, thing = reference.rpartition(":")
    return f"{copies[file]}:{thing}"
