"""A site at work: one process, which keeps PyTorch and the rows loaded and opens no port."""

import logging
from pathlib import Path
from typing import NoReturn

from fedkeel.config.algorithm_tables import without_own_algorithm
from fedkeel.config.parse import parse
from fedkeel.config.tables import Tables, read_tables
from fedkeel.deployment import signing
from fedkeel.deployment.folders import SiteFolder
from fedkeel.deployment.keys import read_private_key
from fedkeel.deployment.programs import DeploymentError, require_flower
from fedkeel.transports.sites.signatures import SiteKeys
from fedkeel.transports.sites.worker import Worker

log = logging.getLogger("fedkeel.site")


def own_files(tables: Tables, data: Path | None, test_data: Path | None) -> dict[str, Path]:
    """It executes none of the experiment's code, whose hashes have yet to be checked."""
    source, files = parse(without_own_algorithm(tables)).data, dict[str, Path]()
    for flag, key, path in (("--data", "path", data), ("--test-data", "test_path", test_data)):
        if path is not None and not hasattr(source, key):
            raise DeploymentError(f"{flag} would be ignored: this experiment's data has no {key}.")
        files |= {} if path is None else {key: path.expanduser().absolute()}
    if data is None and hasattr(source, "path"):
        raise DeploymentError("Name this site's own file, folder or pattern with --data.")
    return files


def _worker(site: SiteFolder, data: Path | None, test_data: Path | None) -> Worker:
    name, tables = site.settings["name"], read_tables(site.experiment)
    files = own_files(tables, data, test_data)
    keys = SiteKeys(read_private_key(site.key), site.roster, signing.trusted_by(site))
    return Worker(name, tables, files, site.runs, site.records, site.limits, keys, signing.held_hashes(site))


def join(site: SiteFolder, data: Path | None, test_data: Path | None) -> NoReturn:
    require_flower()
    from fedkeel.deployment.answering import Answering
    from fedkeel.deployment.connection import stay_connected

    limits = site.limits
    if not site.key.exists():
        raise DeploymentError(f"This site has no key yet. Make one with: fedkeel deploy key {site.path}")
    with site.locked("deploy site"), site.logging("site"):
        worker = _worker(site, data, test_data)
        log.info("This site's min_rows is %s.", limits.min_rows)
        worker.check()
        key = read_private_key(site.key)
        stay_connected(site, key, Answering(worker, key, limits.max_request_mb).serve)
