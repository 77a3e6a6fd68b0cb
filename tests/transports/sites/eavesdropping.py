"""Searching what a coordinator received for what the sites computed."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from fedkeel.plugins.secure_aggregation import aggregators


@contextmanager
def recorded_replies():
    """While a run with `updates.secure` is simulated: every client's uploads and loss, as floats and as words."""
    numbers = []
    words_of = aggregators.words_of

    def recording(result, *rest):
        words = words_of(result, *rest)
        floats = [moves.dense() for moves in result.uploads.values()] + [result.statistics.loss]
        numbers.extend(each.double().numpy().ravel() for each in floats)
        large = [each for name, each in words.items() if name.startswith(("update/", "increment/"))]
        numbers.extend(each.numpy().ravel() for each in large)
        return words

    with mock.patch.object(aggregators, "words_of", recording):
        yield numbers


def found_in(received, numbers):
    """How many of these numbers are at any offset of these bytes, to within the rounding of another machine."""
    floats = np.concatenate([each for each in numbers if each.dtype == np.float64])
    words = np.concatenate([each for each in numbers if each.dtype == np.int64])
    # Zeros, and small integers, occur in any header.
    floats = floats[np.abs(floats) > 1e-6]
    words = words[np.abs(words) > 1 << 24]
    assert len(floats) and len(words)

    def near(kind, sought, tolerance):
        size = np.dtype(kind).itemsize
        views = [np.frombuffer(received, kind, (len(received) - at) // size, at) for at in range(size)]
        with np.errstate(invalid="ignore"):
            seen = np.sort(np.concatenate(views).astype(np.float64))
        return int((np.searchsorted(seen, sought + tolerance) > np.searchsorted(seen, sought - tolerance)).sum())

    return near("<f8", floats, 1e-10 * np.abs(floats)) + near("<i8", words.astype(np.float64), 2.5)
