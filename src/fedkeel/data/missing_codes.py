"""Numbers such as -999 that stand for a missing value, and are read as if they had been measured."""

from dataclasses import dataclass

import numpy as np

from fedkeel.core.arrays import Floats
from fedkeel.core.phrases import quoted
from fedkeel.data.federation import Federation
from fedkeel.data.matrix import Inputs, at_most, single_targets
from fedkeel.data.tables.encoding import TableEncoding

_ROWS, _FEWEST = 5000, 3
_RANGES_AWAY = 3
"""From the other values. A cap, such as an income of 99999, lies just beyond them."""


@dataclass(frozen=True)
class MissingCode:
    """`column` is a table's. Arrays have no key that could say what is missing."""

    column: str | None
    code: int
    message: str


def is_all_nines(value: float) -> bool:
    """Such as 99 or -999, up to rounding."""
    code = abs(round(value))
    return code > 9 and set(str(code)) == {"9"} and abs(abs(value) - code) < 1e-5 * code


def _code_in(values: Floats, name: str, column: str | None) -> MissingCode | None:
    for extreme in (values.min(), values.max()):
        code, others = round(float(extreme)), values[values != extreme]
        if not is_all_nines(float(extreme)) or len(values) - len(others) < _FEWEST or len(np.unique(others)) < _FEWEST:
            continue
        if np.abs(others - code).min() > _RANGES_AWAY * np.ptp(others):
            advice = "list it in data.missing_in" if column else "fill those gaps in, or leave their rows out"
            message = (
                f"{name} is {code} in {1 - len(others) / len(values):.1%} of the rows, and otherwise from "
                f"{others.min():.4g} to {others.max():.4g}. If that stands for a missing value, {advice}."
            )
            return MissingCode(column, code, message)
    return None


def missing_codes(federation: Federation) -> list[MissingCode]:
    if (inputs := Inputs.of(federation)) is None or inputs.are_tokens or len(inputs.shape) != 1:
        return []
    examples, fitted = federation.train.examples, federation.preprocessing
    table = fitted if isinstance(fitted, TableEncoding) else None
    rows = at_most(federation.train, _ROWS)[0]
    x, found = inputs.matrix(examples, rows).astype(np.float64), []
    if table is None:
        found += [_code_in(values, inputs.name(index), None) for index, values in enumerate(x.T)]
    elif inputs.columns is not None:
        for feature in table.features:
            if feature.kind == "number" and feature.name in inputs.columns:
                # A gap was given the mean, which is not among the values.
                values = x[:, inputs.columns.index(feature.name)]
                values = (values[values != 0] if values.any() else values) * feature.scale + feature.mean
                found.append(_code_in(values, quoted(feature.name), feature.name))
    if (targets := single_targets(examples, rows)) is not None and not targets[1]:
        y = targets[0] * fitted.target_scale + fitted.target_mean if fitted else targets[0]
        found.append(_code_in(y, "The target", table.target if table and isinstance(table.target, str) else None))
    return [code for code in found if code is not None]
