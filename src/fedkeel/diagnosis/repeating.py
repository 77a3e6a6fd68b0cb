"""Whether a run can be repeated here, and from what."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedkeel.config.choices import APP, GIVEN
from fedkeel.config.parse import Given
from fedkeel.config.plug_ins import ROLES
from fedkeel.config.tables import NAMED_BY_OBJECT, Tables, flatten, read_tables, with_values
from fedkeel.diagnosis.controls import NoControls
from fedkeel.diagnosis.past_run import PastRun


@dataclass(frozen=True)
class Objects:
    """What `fit` was given, which its folder cannot hold."""

    model: Any
    clients: Any
    test: Any
    loss: Any
    collate: Any = None


def reopen(past: PastRun, objects: Objects | None) -> tuple[Tables, Given | None]:
    if past.settings.get("data.name") == APP:
        raise NoControls("The run is of a Flower app, whose clients keep their rows and their code.")
    if (status := past.summary["status"]) in ("running", "interrupted"):
        raise NoControls(f"The run is {status}, or it ended in an error. Let it finish, or resume it.")
    if not past.client_records.steps.any():
        raise NoControls("No client's training was recorded.")
    for original, copy in past.summary.get("code", {}).items():
        if _content(Path(original)) != _content(past.folder.path / copy):
            raise NoControls(f"{original} has changed or moved since the run.")
    tables = read_tables(past.folder.experiment)
    passed = [key for key, value in flatten(tables.values).items() if str(value).startswith(f"{GIVEN}:")]
    if deciding := {"clients.sampling", *(f"{table}.name" for table in NAMED_BY_OBJECT)}.intersection(passed):
        raise NoControls(f"Its {min(deciding)} was a Python object. Controls need it as file.py:thing.")
    # The model does not depend on these.
    tables = with_values(tables, {key.removesuffix(".name"): None for key in passed if key.split(".")[0] in ROLES})
    if past.settings.get("data.name") != GIVEN:
        return tables, None
    if objects is None:
        raise NoControls("fedkeel.fit made the run. Pass its model, clients and test to fedkeel.doctor.")
    if past.settings["algorithm.name"].startswith(f"{GIVEN}:"):
        raise NoControls("Its algorithm is a class that was passed to fedkeel.fit.")
    if (loss := past.settings.get("model.loss")) == GIVEN and (loss := objects.loss) is None:
        raise NoControls("Pass fedkeel.doctor the loss that fedkeel.fit was given.")
    bare = with_values(tables, dict.fromkeys(("data.name", "model.name", "model.loss")))
    return bare, Given(objects.model, loss, objects.clients, objects.test, None, collate=objects.collate)


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
