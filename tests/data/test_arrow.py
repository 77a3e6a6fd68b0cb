import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.data import arrow

CELLS = {
    "string": st.text(max_size=4),
    "bool": st.booleans(),
    "int32": st.integers(-(2**31), 2**31 - 1),
    "uint8": st.integers(0, 255),
    "float32": st.floats(width=32),
    "float64": st.floats(),
}


@pytest.mark.parametrize("kind", CELLS)
@given(st.data())
def test_conversions_give_what_pyarrows_own_give(kind, data):
    cell = CELLS[kind] | st.none() if data.draw(st.booleans()) else CELLS[kind]
    chunks = [pa.array(cells, kind)[1:] for cells in data.draw(st.lists(st.lists(cell, max_size=12), max_size=3))]
    for values in pa.chunked_array(chunks, kind), *chunks:
        expected, found = values.to_numpy(zero_copy_only=False), arrow.to_numpy(values)
        assert found.dtype == expected.dtype
        np.testing.assert_array_equal(found, expected)
        if kind == "string" or expected.dtype != object:
            back = pa.array(expected[::2], kind if kind == "string" else None, from_pandas=True)
            assert arrow.from_numpy(expected[::2]).equals(back)
