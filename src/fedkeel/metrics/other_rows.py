"""The scores of test rows, taken on other rows and under other names."""

from collections.abc import Callable
from dataclasses import dataclass

from fedkeel.core.evaluation import Evaluation, Metric
from fedkeel.core.model import Models
from fedkeel.core.workers import Map
from fedkeel.errors import ModelError


@dataclass(frozen=True)
class OnOtherRows(Metric):
    """`metric` has those rows as its test rows.

    Attributes:
        renamed: From what follows `test_` in a score's name, its new name, or None to leave it out.
        what: The rows, for messages.
    """

    metric: Metric
    renamed: Callable[[str], str | None]
    what: str

    def evaluate(self, models: Models, map_: Map) -> Evaluation:
        try:
            scores = self.metric.evaluate(models, map_).scores
        except ModelError as failure:
            raise ModelError(f"On {self.what}: {failure}") from failure
        names = {key: self.renamed(key.removeprefix("test_")) for key in scores if key.startswith("test_")}
        return Evaluation({name: scores[key] for key, name in names.items() if name is not None})
