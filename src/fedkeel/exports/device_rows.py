"""The part of a device export's README that says how an app makes this model's inputs and targets."""

from collections.abc import Iterator

from fedkeel.core.phrases import counted
from fedkeel.data.preprocessing import Preprocessing
from fedkeel.data.tables.encoding import TableEncoding
from fedkeel.data.tables.features import Feature
from fedkeel.exports.markdown import code, table
from fedkeel.exports.table import input_positions, missing_words
from fedkeel.prediction.predictor import Predictor
from fedkeel.transports.devices.format import Plan
from fedkeel.transports.devices.rows import row_form

_VALUES = {"number": "the number", "date": "the days since 1970-01-01 in UTC", "boolean": "1 for yes and 0 for no"}


def _standardised(name: str, mean: float, scale: float) -> str:
    return code(f"({name} {'+' if mean < 0 else '-'} {abs(mean)!r}) / {scale!r}")


def _formulas(feature: Feature) -> Iterator[str]:
    if feature.kind == "category":
        yield from (f"1 if it is {code(level)}, or else 0" for level in feature.levels)
    else:
        yield f"{_standardised('x', feature.mean, feature.scale)}, where x is {_VALUES[feature.kind]}. 0 if missing"
    if feature.flagged:
        yield "1 if it is missing, or else 0"


def _table_inputs(fitted: TableEncoding) -> Iterator[str]:
    inputs = sorted(
        (position, code(feature.name), formula)
        for feature, positions in zip(fitted.features, input_positions(fitted.features), strict=True)
        for position, formula in zip(positions, _formulas(feature), strict=True)
    )
    yield table(["Input", "Column", "Value"], ([str(position), *cells] for position, *cells in inputs))
    words = dict.fromkeys(word for feature in fitted.features for word in missing_words(feature, fitted.format) if word)
    yield (
        "Compare categories in lower case, without padding or a closing full stop. A missing value is never NaN "
        "among the inputs. `preprocessing.json` has the same figures by column, and not in this order. There "
        "`flagged` means that a column has an input for being missing."
    )
    if words:
        yield (
            f"In training, empty cells were missing, and so were {', '.join(map(code, words))}. Those that count in "
            "only some columns are under `missing_in` in that file."
        )


def _array_inputs(predictor: Predictor) -> Iterator[str]:
    scales = row_form(predictor).byte_scales
    if not scales:
        source = "that `preprocessing.json` describes" if predictor.preprocessing else "that the model was given"
        yield f"They are on the scale {source}."
        return
    yield "They may be bytes, which the library converts as below. To give floats, convert them so yourself."
    names = map(str, range(len(scales))) if len(scales) > 1 else ["All"]
    formulas = (code(f"{scale:.9g} * byte {'-' if shift < 0 else '+'} {abs(shift):.9g}") for scale, shift in scales)
    yield table(["Channel", "The model gets"], zip(names, formulas, strict=True))


def _targets(plan: Plan, fitted: Preprocessing | None) -> Iterator[str]:
    is_label = plan.loss == "cross_entropy"
    form = f"an int32 under {plan.outputs:,}" if is_label else counted(plan.outputs, "float32 number")
    yield f"A row's target is {form}."
    if fitted is None:
        return
    if fitted.labels:
        yield table(["Target", "Label"], ([str(i), code(label)] for i, label in enumerate(fitted.labels)))
    elif fitted.label_columns:
        yield f"They are 1 for yes and 0 for no, in the columns {', '.join(map(code, fitted.label_columns))}."
    else:
        yield f"For a value y it is {_standardised('y', fitted.target_mean, fitted.target_scale)}."


def rows_of_this_model(plan: Plan, predictor: Predictor) -> Iterator[str]:
    fitted = predictor.preprocessing
    yield "## This model's rows"
    yield f"A row's inputs are finite float32 numbers, of shape `{list(predictor.shapes.inputs)}`."
    yield from _table_inputs(fitted) if isinstance(fitted, TableEncoding) else _array_inputs(predictor)
    yield from _targets(plan, fitted)
