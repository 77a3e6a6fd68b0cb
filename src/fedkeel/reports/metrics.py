"""What each metric is called, which of them share a chart, and which is a run's main score."""

from collections.abc import Collection
from dataclasses import dataclass

from fedkeel.metrics.final.wording import NAMES
from fedkeel.studies.measure import Measure

SECTIONS = "Progress", "Final scores", "Clients", "Between clients", "Optimiser"
PROGRESS, SCORES, CLIENTS, PAIRS, OPTIMISER = SECTIONS
SPLITS = "test", "validation"
TRAFFIC = "bytes_up", "bytes_down"
CLOCK = ("clock",)

_MAIN_SCORES = (
    *(f"{split}_{measure}" for measure in ("perplexity", "dice", "accuracy") for split in SPLITS),
    "distance",
    *(f"{split}_{measure}" for measure in ("rmse", "loss") for split in SPLITS),
    *("residual", "gap", "train_loss"),
)
_SPELLING = {"dice": "Dice", "rmse": "RMSE", "f1": "F1", "auroc": "AUROC", "train": "training"}


def words(key: str) -> str:
    # A user's own metric may have "f1" in its name, and be of one class.
    if key in ("test_f1", "validation_f1"):
        return key.replace("_f1", f" {NAMES['f1']}")
    return " ".join(_SPELLING.get(word, word) for word in key.split("_"))


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def main_score(keys: Collection[str]) -> str | None:
    return next((key for key in _MAIN_SCORES if key in keys), None)


def higher_is_better(key: str) -> bool:
    return Measure(key).sign < 0


@dataclass(frozen=True)
class Panel:
    """Metrics that share a chart.

    Attributes:
        lines: Each metric's name in the legend.
        bands: For a metric, the two that bound its shaded range.
        may_be_log: Whether the axis turns logarithmic when the values span decades.
    """

    name: str
    section: str
    title: str
    label: str
    lines: dict[str, str]
    caption: str = ""
    bands: dict[str, tuple[str, str]] | None = None
    may_be_log: bool = True

    @property
    def keys(self) -> list[str]:
        return [*self.lines, *(key for pair in (self.bands or {}).values() for key in pair)]


def _score(measure: str) -> Panel:
    lines = {f"{split}_{measure}": split for split in SPLITS} | {f"test_{measure}_worst": "test, worst client"}
    lines[f"global_test_{measure}"] = "test, global model"
    lines[f"test_{measure}_worst_group"], name = "test, worst group", words(measure)
    return Panel(measure, PROGRESS, capitalised(name), name, lines, may_be_log=not higher_is_better(measure))


def _single(key: str, section: str, title: str, label: str, caption: str, may_be_log: bool = True) -> Panel:
    return Panel(key, section, title, label, {key: label}, caption, may_be_log=may_be_log)


def _spread(key: str, title: str, label: str, caption: str) -> Panel:
    lines, bands = {f"{key}_median": "median"}, {f"{key}_median": (f"{key}_min", f"{key}_max")}
    return Panel(key, OPTIMISER, title, label, lines, f"{caption} The shading spans all parameters.", bands)


PANELS = (
    *map(_score, ("perplexity", "dice", "accuracy", "rmse")),
    _single("distance", PROGRESS, "Distance to the solution", "relative distance", ""),
    Panel(
        "loss",
        PROGRESS,
        "Loss",
        "loss",
        {
            "test_loss": "test",
            "validation_loss": "validation",
            "global_test_loss": "test, global model",
            "train_loss": "training",
        },
        "A training loss is taken during the clients' own steps, so it can be low while the shared model is poor.",
    ),
    _single("residual", PROGRESS, "Residual", "residual", "It is zero at a solution."),
    _single("gap", PROGRESS, "Duality gap", "gap", "What the players could gain by changing their moves."),
    _single("epsilon", PROGRESS, "Privacy spent", "epsilon", "The total up to each round.", may_be_log=False),
    Panel(
        "group_gaps",
        PROGRESS,
        "Gaps between groups",
        "gap in the test rate",
        {f"test_{rate}_gap": words(rate) for rate in ("error", "false_negative", "false_positive", "positive")},
        "How far the groups' rates differ.",
        may_be_log=False,
    ),
    _single(
        "attack_success_rate",
        PROGRESS,
        "Backdoor",
        "attack success rate",
        "The share of test rows of the other classes that get the attackers' label once they carry the trigger.",
        may_be_log=False,
    ),
    Panel(
        "defence",
        CLIENTS,
        "Attackers caught",
        "share",
        {"defence_precision": "precision", "defence_recall": "recall"},
        "So far: precision is the attackers' share of the rejections, and recall the rejected share of their models.",
        may_be_log=False,
    ),
    Panel(
        "links",
        CLIENTS,
        "Models passed between peers",
        "models in the round",
        {"links": "offered", "links_accepted": "accepted"},
        may_be_log=False,
    ),
    Panel(
        "ranking",
        PROGRESS,
        "F1 and AUROC",
        "score",
        {f"{split}_{measure}": words(f"{split}_{measure}") for split in SPLITS for measure in ("f1", "auroc")},
        "Means over the classes, so a rare class counts as much as a common one.",
        may_be_log=False,
    ),
    Panel(
        "steps",
        OPTIMISER,
        "Size of the server's steps",
        "norm",
        {"step_norm": "change in the model", "update_norm": "aggregate update", "first_moment_norm": "first moment"},
        "Steps that stop shrinking point to noise, drift or too high a rate.",
    ),
    _spread("second_moment", "Second moment", "second moment v", "The server's running estimate of squared updates."),
    _spread("effective_lr", "Effective step size", "lr / (√v + τ)", "What the server multiplies its momentum by."),
    Panel(
        "admm_residuals",
        OPTIMISER,
        "ADMM's residuals",
        "residual",
        {"primal_residual": "primal", "dual_residual": "dual"},
        "A primal residual far above the dual asks for a larger rho, and one far below it for a smaller.",
    ),
    _single("staleness", CLIENTS, "Staleness", "mean staleness", "The server's steps since a download.", False),
    _single("late", CLIENTS, "Late replies", "replies", "Cut off, or beaten by faster ones.", may_be_log=False),
    _single("rho", OPTIMISER, "ADMM's penalty", "rho", ""),
    _single("control_norm", OPTIMISER, "Control variate", "norm of c", "The server's estimate of the mean gradient."),
    _single("server_lr", OPTIMISER, "Server rate", "server rate", ""),
    _single("stability", OPTIMISER, "Stability", "stability", "How much the norms of the clients' own operators vary."),
)

SETTINGS = "rho", "server_lr"
"""These get a chart only if they change."""

_BOOKKEEPING = "round", "seconds", "clock", "clients", "accepted", "distrusted", "operator_calls", *TRAFFIC


def _of_plug_ins(settings: Collection[str]) -> list[Panel]:
    """For an experiment's own metrics, and for the usual ones on its further test sets."""
    metrics, sets = (
        list(dict.fromkeys(key.split(".")[1] for key in settings if key.startswith(f"{table}.")))
        for table in ("metrics", "extra_tests")
    )
    panels: list[Panel] = []
    for name in metrics:
        lines = {f"{split}_{name}": words(split) for split in (*SPLITS, *sets)}
        panels.append(Panel(f"own_{len(panels)}", PROGRESS, capitalised(words(name)), words(name), lines))
    for name in ("dice", "accuracy", "rmse", "loss"):
        lines = {f"{split}_{name}": words(split) for split in sets}
        title = f"{capitalised(words(name))} on further test sets"
        panels.append(Panel(f"further_{name}", PROGRESS, title, words(name), lines, may_be_log=name == "loss"))
    return panels


def panels_for(keys: Collection[str], settings: Collection[str] = (), most_others: int = 12) -> list[Panel]:
    """Those with something to show, and then one for each metric that only its algorithm knows.

    Args:
        settings: The dotted keys of the experiments.
    """
    panels = [*PANELS, *_of_plug_ins(settings)]
    known = {*_BOOKKEEPING, *(key for panel in panels for key in panel.keys)}
    sets = "train", "global", *SPLITS, *(key.split(".")[1] for key in settings if key.startswith("extra_tests."))
    others = [key for key in keys if key not in known and not key.startswith(tuple(f"{name}_" for name in sets))]
    return [panel for panel in panels if any(key in keys for key in panel.lines)] + [
        Panel(f"metric_{number}", OPTIMISER, capitalised(words(key)), words(key), {key: words(key)})
        for number, key in enumerate(others[:most_others], 1)
    ]
