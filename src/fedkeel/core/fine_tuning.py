"""The `[fine_tuning]` table."""

from dataclasses import dataclass

from fedkeel.core.options import OptionError, Options, Positive, Steps


@dataclass(frozen=True, kw_only=True)
class FineTuning(Options):
    """Each client trains a copy of its model on its own rows before it is scored. The rounds are not affected.

    The copy is also the client's final model. The optimiser is that of `[local]`, with no earlier state.

    Args:
        epochs: Passes over the client's rows. By default 1, unless `steps` is given.
        steps: Steps, in place of `epochs`.
        lr: By default `local.lr`, without its schedule.
    """

    epochs: Steps | None = None
    steps: Steps | None = None
    lr: Positive | None = None

    def check(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise OptionError("steps", "and epochs both say how long a client trains. Give only one.")
        if self.epochs is self.steps is None:
            object.__setattr__(self, "epochs", 1)
