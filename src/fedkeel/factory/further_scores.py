"""The scores that an experiment asks for: its own metrics, further test sets, and a backdoor's success rate."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedkeel.attacks.attack import Victim
from fedkeel.attacks.backdoor import Backdoor
from fedkeel.config.experiment import Experiment
from fedkeel.core.evaluation import Evaluator, Metric
from fedkeel.core.options import OptionError
from fedkeel.core.own_code import PlugIn
from fedkeel.data import python
from fedkeel.data.collating import Collate
from fedkeel.data.examples import Form, TensorExamples, check_alike
from fedkeel.data.federation import Split
from fedkeel.data.poisoning import Triggered
from fedkeel.data.preprocessing import Remarks
from fedkeel.data.row_sets import is_one_set
from fedkeel.errors import ModelError
from fedkeel.metrics.held_out import HELD_OUT
from fedkeel.metrics.other_rows import OnOtherRows
from fedkeel.metrics.own import OwnMetrics
from fedkeel.problems import fitting
from fedkeel.problems.supervised import Supervised


def further_scores(experiment: Experiment, supervised: Supervised, victim: Victim, remarks: Remarks) -> list[Metric]:
    listed = experiment.listed

    def own(splits: dict[str, Split]) -> list[Metric]:
        given = supervised.given_data.train.examples.given
        metrics = OwnMetrics(listed.metrics, supervised.network, splits, supervised.training.scored, given)
        return [metrics] if listed.metrics else []

    held_out = {name: split for name, split in supervised.federation.splits.items() if name in HELD_OUT}
    if listed.metrics and not (held_out or listed.extra_tests):
        raise OptionError("metrics", "would be ignored: there are no test or validation rows to compute them on.")
    found = own(held_out)
    for name, source in listed.extra_tests.items():
        what = f"the test set {name}"
        split = _extra_test(source, what, supervised, getattr(experiment.data, "collate", None))
        metric = Evaluator([supervised.scorer_of(split), *own({"test": split})])
        found.append(OnOtherRows(metric, f"{name}_{{}}".format, what))
    if isinstance(experiment.attack, Backdoor):
        found += _success_rate(experiment.attack, supervised, victim, remarks)
    return found


def _extra_test(source: PlugIn, what: str, supervised: Supervised, collate: Collate | None) -> Split:
    """Rows that all clients share, in the run's types and on its device."""
    given = supervised.given_data
    train = given.train.examples
    rows: Any = source.source
    if callable(rows) and not is_one_set(rows):
        test = given.test and given.test.only(supervised.training.scored)
        rows = source(offers={"test": lambda: test.examples.take(test.rows)} if test and train.is_plain else {})
    examples = python.further_test_set(rows, what, collate, train)
    if train.scales_bytes and isinstance(examples, TensorExamples) and examples.x.dtype == torch.uint8:
        examples = replace(examples, pixels=torch.float32)
    check_alike([train, examples], ["the training set", what])
    split = Split(examples, np.arange(len(examples)), np.array([0, len(examples)]), shared=True)
    x, y = supervised.train.examples.take(
        supervised.train.rows[:2] if train.is_plain else fitting.sample_rows(supervised.train)
    )
    network = supervised.network
    try:
        alone = replace(given, train=split, validation=None, test=None)
        fitting.check_classes(alone, fitting.classes_scored(network.template, network.loss, x, y))
    except ModelError as failure:
        raise ModelError(f"In {what}: {failure}") from None
    dtype = supervised.model.dtype
    form = Form(supervised.model.device, x.dtype if train.is_plain else dtype, y.dtype if train.has_targets else dtype)
    return replace(split, examples=examples.to(form))


def _success_rate(attack: Backdoor, supervised: Supervised, victim: Victim, remarks: Remarks) -> list[Metric]:
    """The accuracy on triggered test rows of the other classes, were the target their label."""
    label = attack.label(victim)
    if (test := supervised.federation.test) is None:
        remarks.warnings.append("There are no test rows, so the backdoor's success rate is not measured.")
        return []
    if not supervised.outputs.classifies:
        remarks.warnings.append("The outputs are not known to be classes, so there is no attack_success_rate.")
        return []
    others = (test.examples.y.reshape(-1) != label).cpu().numpy()[test.rows]
    offsets = np.concatenate([[0], others.cumsum()])[test.offsets]
    split = Split(
        Triggered(test.examples, attack.stamp, label, test.examples.y), test.rows[others], offsets, test.shared
    )
    return [OnOtherRows(supervised.scorer_of(split), {"accuracy": "attack_success_rate"}.get, "the triggered rows")]
