"""What a coordinator may ask, and the frame of a site's answer."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field

from fedkeel.config import catalogue
from fedkeel.core.peers import JudgingRows
from fedkeel.core.state import State
from fedkeel.data.agreement import MOST_ROWS, Agreement, Tally
from fedkeel.metrics.final.scoring import Choices
from fedkeel.transports.sites.secure.messages import SumRequest
from fedkeel.transports.sites.wire import Malformed, Message, Tensors, parsed

Topic = Literal["survey", "detail", "ready", "train", "mix", "score", "final", "unmask", "conclude"]
Step = Literal["training", "validation", "test", "spread"]
Command = Literal["run", "data"]

TOPICS_ON_ROWS = "survey", "detail"
"""Those that come before the sites have agreed on their rows."""

NOT_THE_COORDINATORS = "unsigned", "bad signature", "misaddressed", "replayed", "large request", "other app"
"""The refusals that anybody who can reach a site can bring about."""

_REFUSALS = {
    "failed": "it failed, and its own log says why",
    "unusable data": "its files do not fit the experiment, and its own log says why",
    "changed data": "its files have changed since this run began. It has to put the earlier ones back",
    "lost state": "IT HAS LOST ITS STATE for this run, so that it no longer agrees with the coordinator's. It has to "
    "restore its folder from a backup, or else a new run is needed",
    "other terms": "its copy of the experiment has another [data], {plugins}, model.personal, model.buffers, "
    "model.weights, .py file, path in args or updates.secure or, under {plugin_names}, another seed, "
    "data.test_fraction or data.validation_fraction. Its own log says which",
    "other model": "it built another initial model, perhaps with another version of PyTorch",
    "other version": "it has another version of fedkeel",
    "few rows": "it has fewer training rows than the min_rows in its site.toml (10 by default). Hold out fewer rows, "
    "leave it out of engine.sites, or ask it to lower min_rows",
    "few held-out rows": "it has fewer test or validation rows than the min_rows in its site.toml (10 by default). "
    "Raise data.test_fraction or data.validation_fraction, set that fraction to 0, or ask it to lower min_rows",
    "small update": "its update would come from fewer rows than the min_rows in its site.toml (10 by default), in "
    "all or in one of a game's groups. Raise local.batch_size or local.steps, or ask it to lower min_rows",
    "small group": "the game has a term for a group or class, or for a group's rows with one label, of which it has "
    "fewer training rows than the min_rows in its site.toml (10 by default). Merge small groups, change game.over or "
    "game.equal, leave it out of engine.sites, or ask it to lower min_rows",
    "rare value": "it has a label, group or token that no site named, since at each fewer rows have it than the "
    "min_rows in its site.toml (10 by default). List the classes in data.labels or set data.task, for arrays give a "
    "model of your own, merge small groups, or ask it to lower min_rows",
    "private counts": "under privacy for rows it counts neither the classes in data.labels nor the values in a "
    "column of numbers. If other sites have words in that column, list it in data.categorical. Its own log says which",
    "no roster": "secure aggregation needs every site's public key, and it lacks some. Send it a copy of the "
    "coordinator's keys/ for its own folder, and compare what fedkeel deploy fingerprint prints",
    "other roster": "another site's session key is not signed with the key that it has in its keys/. Its own log says "
    "whose. Compare what fedkeel deploy fingerprint prints",
    "few sites": "a secure sum could have fewer sites than the min_sites in its site.toml. Raise engine.quorum or "
    "clients.per_round, or ask it to lower min_sites",
    "other sum": "the request would have let its reply out of the secure sum, and its own log says how",
    "overtaken": "it has had a later request in this run. Is another coordinator running, or was the clock set back?",
    "other app": "it runs no Flower app, and answers only fedkeel's own",
    "unsigned": "it obeys only signed requests",
    "bad signature": "the request was altered, or not signed with the key whose public half is in its folder",
    "misaddressed": "the request was for another site. Is its key in keys/ under another's name?",
    "replayed": "the request was no newer than one that it has obeyed. If the coordinator's clock was set back, its "
    "own log says what to do",
    "large request": "the request was larger than the max_request_mb in its site.toml",
    "malformed request": "the request was signed, but it could not read it. Has it another version of fedkeel?",
    "unheld code": "a .py file there does not have the hash that it holds in code.sha256. Its own log says which",
    "require_secure": "its site.toml has require_secure = true, so the run needs updates.secure",
    "min_sites": "the run has fewer sites than the min_sites in its site.toml (3 by default)",
    "class_counts": 'its site.toml has class_counts = false, and local.class_weight = "balanced" asks for those. '
    "Give the weights as a list",
    "privacy_unit": "its site.toml requires that it add noise of its own, with the unit in privacy_unit",
    "max_epsilon": "its site.toml requires that it add noise of its own, with a privacy.epsilon within max_epsilon",
    "max_delta": "its site.toml requires that it add noise of its own, with a privacy.delta within max_delta",
    "awaiting approval": "its site.toml has approve_runs = true, and its operator has not yet approved these settings",
    "declined": "its site.toml has approve_runs = true, and its operator has declined these settings",
}
"""All that a site ever says of what went wrong. Exceptions quote rows, so their text stays in its own log."""


def refusals() -> dict[str, str]:
    """Those, and the plugins' own."""
    plugins = catalogue.plugins()
    names = {"plugins": ", ".join(f"[{name}]" for name in plugins), "plugin_names": " or ".join(plugins)}
    own = {reason: text.format_map(names) for reason, text in _REFUSALS.items()}
    return own | {reason: text for plugin in plugins.values() for reason, text in plugin.refusals.items()}


class Refusal(Exception):
    """At a site: `reason` is sent, and `detail` is only logged."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or refusals()[reason])
        self.reason = reason
        self.may_tell_of_rows = reason not in (*NOT_THE_COORDINATORS, "other terms", "other version")

    @classmethod
    def of_settings(cls, reason: str, detail: str) -> Self:
        """One whose detail says nothing of the rows, and so may stand in the audit log."""
        refusal = cls(reason, detail)
        refusal.may_tell_of_rows = False
        return refusal


class RunConfig(Message):
    """The experiment, and a hash of each of its `.py` files by name."""

    run: Annotated[str, Field(pattern=r"^[0-9a-f-]{1,40}$")]
    tables: dict[str, Any]
    code: dict[str, str]


class Sender(Message):
    """Who ran the coordinator's command, by its own word."""

    account: Annotated[str, Field(max_length=100)]
    host: Annotated[str, Field(max_length=255)]


class Version(Message):
    """What every version of fedkeel can read of another's request."""

    model_config = ConfigDict(extra="ignore")

    version: str


class _Round(Message):
    model_config = ConfigDict(extra="ignore")

    round: int | None = None


class Request(Message):
    """A request's header. Each is complete in itself, so a site that has just started can answer any.

    Attributes:
        ticket: Rises from request to request, and is the version of any state that this one leaves at the site.
        site: The one that it is for.
        seconds: For how long the coordinator may repeat it.
        terms: The run's config.
        base: The version of the site's state that the coordinator has accepted, or 0 for none yet.
        saved: The version that the coordinator's last checkpoint has, to which it may go back.
        saved_round: The round of that checkpoint, or less. No round up to it will be asked for again.
        body: JSON, of a kind that depends on the topic.
        secure_sum: If the answer is to be masked, with whom.
    """

    version: str
    topic: Topic
    ticket: int
    site: str
    seconds: Annotated[float, Field(ge=0)]
    sender: Sender
    command: Command = "run"
    terms: RunConfig
    agreement: Agreement | None
    base: int
    saved: int
    saved_round: int = 0
    body: str
    secure_sum: SumRequest | None = None

    @property
    def round(self) -> int | None:
        """The one that its body names, for the logs."""
        try:
            return parsed(_Round, self.body).round
        except Malformed:
            return None


class Answer(Message):
    """An answer's header. A ticket of 0 is that of a request which could not be read or believed.

    Attributes:
        request: With such a refusal, the SHA-256 of all the bytes that were refused.
        turned_away: By reason, how many requests the site has refused in that way since its last answer.
    """

    ticket: int
    refusal: str | None = None
    request: str | None = None
    turned_away: dict[str, Tally] = Field(default={})
    body: str = "{}"


@dataclass(frozen=True)
class Reply:
    """What a site has made of a request. `state` is to be kept under the request's ticket, even if it is empty."""

    body: Message
    tensors: Tensors = field(default_factory=State)
    state: State | None = None


class EmptyBody(Message):
    pass


class ModelOutline(Message):
    """Enough of the initial model to tell whether a site built the same."""

    shapes: dict[str, list[int]]
    norm: float


class Readiness(Message):
    """`loss` is the initial model's on a few rows, and `warnings` how many the site logged about its files."""

    rows: Annotated[int, Field(ge=1, le=MOST_ROWS)]
    steps_per_epoch: Annotated[int, Field(ge=1, le=MOST_ROWS)]
    loss: Annotated[float, Field(ge=0)] | None
    warnings: Tally
    shares: list[list[Annotated[float, Field(ge=0, le=1.001)]]]
    judges_on: JudgingRows = "validation"
    class_counts: list[list[Annotated[float, Field(ge=0, le=1e18)]]] = Field(default=[])


class TrainBody(Message):
    """One site's work in a round. `noise` is the noise multiplier of its transforms, if they have one."""

    round: int
    lr: float
    steps: int
    key: int
    devices: dict[str, float | None]
    noise: Annotated[float, Field(gt=0)] | None


class MixBody(Message):
    round: int
    metropolis: list[float]
    moved: float


class ScoreBody(Message):
    """Which model a site is to take.

    Attributes:
        own: Its own, if it has one, and not the one that is sent.
        work: For a site that makes its own anew.
    """

    own: bool = True
    work: TrainBody | None = None


class FinalBody(ScoreBody):
    """One step of the final scores, with what the earlier steps have settled."""

    step: Step
    choices: Choices


class ConcludeBody(ScoreBody):
    """`fetch` asks for the site's own model."""

    fetch: bool
    choices: Choices | None = None
