"""Reading what a Flower app's clients send. One bad reply costs that reply, and never the run."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, Metadata, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID

from fedkeel.transports.flower.arrays import ArrayLayout, Arrays

MOST_EXAMPLES = 2**53
UNREADABLE = 1000
"""The code of the error that stands for a reply which Flower could not inflate. It is none of Flower's own."""

_HEADER_BYTES = 10_000
_WIDEST_NUMBER_BYTES = 16


class BadReply(Exception):
    """`reason` is for the records. `detail` is for the log alone, because it can quote the client."""

    def __init__(self, reason: str, detail: str) -> None:
        self.reason = reason
        self.detail = detail


Stray = tuple[str, BadReply]
"""A node, and why a reply in its name does not count."""


@dataclass(frozen=True)
class NodeReply:
    content: RecordDict
    metrics: Mapping[str, Any]
    examples: float


def first_replies(replies: Iterable[Message], sent: Sequence[Metadata]) -> tuple[dict[str, Message], list[Stray]]:
    """Each node's first reply to one of the messages that were `sent`, and the replies that do not count."""
    addressees = {message.message_id: message.dst_node_id for message in sent}
    asked = {(message.message_id, message.dst_node_id) for message in sent}
    first: dict[str, Message] = {}
    strays = []
    for reply in replies:
        # A Grid that is no SuperLink's may give messages no ids.
        question = reply.metadata.reply_to_message_id if any(addressees) else ""
        node = reply.metadata.src_node_id
        if question and node == SUPERLINK_NODE_ID and reply.has_error():
            # The SuperLink says in its own name that a node has died, or that its reply has expired.
            node = addressees.get(question, node)
        if (question, node) not in asked:
            strays.append((str(node), BadReply("unasked", "it answers no message that this node was sent")))
        elif str(node) in first:
            strays.append((str(node), BadReply("repeated", "only its first reply counts")))
        else:
            first[str(node)] = reply
    return first, strays


def read_answer(reply: Message | None, weight_key: str) -> NodeReply:
    if reply is None:
        raise BadReply("lost", "it did not reply in time")
    if reply.has_error() and reply.error.code == UNREADABLE:
        raise BadReply("malformed", f"Flower cannot decode it ({str(reply.error.reason)[:80]!r})")
    if reply.has_error():
        raise BadReply("failed", f"Flower's error {reply.error.code}: {str(reply.error.reason)[-500:]!r}")
    if len(records := list(reply.content.metric_records.values())) != 1:
        raise BadReply("malformed", f"it has {len(records)} MetricRecords, not 1")
    examples = records[0].get(weight_key)
    if not isinstance(examples, int | float) or not 0 < examples <= MOST_EXAMPLES:
        raise BadReply("malformed", f"its {weight_key} is {str(examples)[:40]}, not a positive number")
    return NodeReply(reply.content, records[0], examples)


def as_numpy(record: ArrayRecord) -> Arrays:
    return {name: array.numpy() for name, array in record.items()}


def read_arrays(answer: NodeReply, form: ArrayLayout) -> Arrays:
    if len(records := list(answer.content.array_records.values())) != 1:
        raise BadReply("malformed", f"it has {len(records)} ArrayRecords, not 1")
    numbers = sum(math.prod(shape) for shape, _ in form.arrays.values())
    if size_of(records[0]) > numbers * _WIDEST_NUMBER_BYTES + len(form.arrays) * _HEADER_BYTES:
        raise BadReply("oversized", f"it has {size_of(records[0]):,} bytes for {numbers:,} numbers")
    try:
        arrays = as_numpy(records[0])
    except Exception as failure:
        raise BadReply("malformed", f"an array cannot be decoded ({type(failure).__name__})") from None
    # NumPy opens an archive as readily as an array.
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise BadReply("malformed", "an array cannot be decoded")
    if misfit := form.misfit(arrays):
        raise BadReply("malformed", misfit)
    return arrays


def size_of(record: ArrayRecord) -> int:
    return sum(len(array.data) for array in record.values())


def with_usual_metrics(answers: Mapping[str, NodeReply]) -> dict[str, NodeReply]:
    """Those whose metrics can be averaged: all finite, and with the names and lengths that most have."""
    forms = {
        node: frozenset((key, np.shape(value)) for key, value in answer.metrics.items())
        for node, answer in answers.items()
        if all(np.isfinite(np.asarray(value, float)).all() for value in answer.metrics.values())
    }
    usual = [form for form, _ in Counter(forms.values()).most_common(1)]
    return {node: answers[node] for node, form in forms.items() if form in usual}


def _first_of(metrics: Mapping[str, Any], names: Iterable[str]) -> float | None:
    numbers = {key.replace("-", "_"): value for key, value in metrics.items() if isinstance(value, int | float)}
    return next((float(numbers[name]) for name in names if name in numbers), None)


def train_loss_in(metrics: Mapping[str, Any]) -> float | None:
    return _first_of(metrics, ("train_loss", "loss"))


def scores_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's loss and accuracy, from among the names that apps give them."""
    found = {
        key: _first_of(metrics, [prefix + name for name in names for prefix in ("test_", "eval_", "val_", "")])
        for key, names in {"test_loss": ["loss"], "test_accuracy": ["accuracy", "acc"]}.items()
    }
    return {key: value for key, value in found.items() if value is not None}
