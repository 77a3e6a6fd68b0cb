"""`pytest --last-skipped` runs only what the previous run skipped, say after an extra has been installed."""

import pytest

_KEY = "fedkeel/skipped"


def pytest_addoption(parser):
    parser.addoption("--last-skipped", action="store_true", help="Run only the tests that the last run skipped.")


def pytest_terminal_summary(terminalreporter, config):
    # The workers of xdist each see only a part of the run.
    if hasattr(config, "cache") and not hasattr(config, "workerinput"):
        config.cache.set(_KEY, [report.nodeid for report in terminalreporter.stats.get("skipped", [])])


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--last-skipped"):
        return
    skipped = config.cache.get(_KEY, None)
    if skipped is None:
        raise pytest.UsageError("--last-skipped needs an earlier run.")
    # A whole file may have been skipped, and then it is the file that is named.
    items[:] = [item for item in items if any(node.nodeid in skipped for node in item.listchain())]
