"""The keys above the first table, `[early_stopping]` and `[scores]`: how long a run goes on, and how it ends."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fedkeel.core.options import Count, NonNegative, Options


@dataclass(frozen=True, kw_only=True)
class General(Options):
    """The keys above the first table.

    Args:
        rounds: How many rounds to run.
        horizon: The rounds that schedules and budgets span. By default the first `rounds`; it stays when a
            run is extended.
        seed: Decides the split, initial weights, cohorts, batches, dropout and lost replies.
        dtype: The type of all floats.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a GPU if there is one.
        evaluate_every: Rounds between scorings. By default `horizon / 20`, from 1 to 10, and 1 with early stopping.
            The last round is always scored.
        checkpoint_every: Rounds between checkpoints. By default they go by the clock, and take under 5% of the run.
            With real clients, the default is 1.
    """

    rounds: Count
    horizon: Count | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    dtype: Literal["float32", "float64"] = "float32"
    device: str = "auto"
    evaluate_every: Count | None = None
    checkpoint_every: Count | None = None


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Options):
    """Stop when the validation score no longer improves.

    The table turns it on, and sets `data.validation_fraction` to 0.1 unless that is given. The saved model is the
    best on the validation rows, whether or not the run stopped early. It needs one global model.

    Args:
        patience: Evaluations without improvement.
        min_delta: The least change that is an improvement.
        metric: The validation score to follow.
    """

    patience: Count = 10
    min_delta: NonNegative = 0.0
    metric: Literal["loss", "accuracy", "f1", "auroc", "dice"] = "loss"


@dataclass(frozen=True, kw_only=True)
class Scores(Options):
    """How the trained model is scored and used. Neither key affects training, so a resumed run may change them.

    Args:
        positive: The positive one of two classes. By default `yes`, `true` or `1` if there is one, and otherwise the
            rarer in the training rows. Where the data has groups, the default is the second class.
        sensitivity: Choose the highest threshold that reaches this on the validation rows. The final scores, `predict`
            and `evaluate` then use it. It sets `data.validation_fraction` to 0.1 unless that is given.
    """

    positive: str | int | float | bool | None = None
    sensitivity: Annotated[float, Field(gt=0, le=1)] | None = None
