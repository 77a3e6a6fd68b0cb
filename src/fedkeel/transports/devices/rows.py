"""What a plan says of a device's rows: the preprocessing that they have had, and what a byte among them means."""

import numpy as np

from fedkeel.data.images.encoding import ImageEncoding
from fedkeel.prediction.predictor import Predictor
from fedkeel.transports.devices.format import RowForm

_ABOUT_FILES = {"format", "carried"}
"""How a table's files were written. A run that keeps an earlier one's preprocessing has its own."""


def _byte_scales(predictor: Predictor) -> list[tuple[float, float]]:
    fitted = predictor.preprocessing
    if isinstance(fitted, ImageEncoding):
        channels = zip(*np.broadcast_arrays(fitted.mean, fitted.scale), strict=True)
        return [(1 / (255 * scale), -mean / scale) for mean, scale in channels]
    if predictor.pixels:
        return [(1 / 255, 0)]
    return [(1, 0)] if predictor.unscaled_bytes else []


def row_form(predictor: Predictor) -> RowForm:
    fitted = predictor.preprocessing
    described = b"" if fitted is None else fitted.model_dump_json(exclude=_ABOUT_FILES).encode()
    return RowForm(described, _byte_scales(predictor))
