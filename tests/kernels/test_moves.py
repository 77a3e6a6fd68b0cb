"""Updates that a kernel left in pieces are the same numbers however they are read."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.core.moves import FormedPiece, Moves
from fedkeel.kernels.stack.factored import FactoredPiece


@given(st.integers(0, 23), st.integers(1, 24), st.lists(st.integers(0, 3), min_size=1, unique=True), st.booleans())
def test_any_columns_of_any_rows(start, width, rows, scaled):
    generator = torch.Generator().manual_seed(0)
    steps, inputs, rest, scale = (torch.randn(4, *shape, generator=generator) for shape in [(2, 3), (2, 7), (3,), ()])
    moves = Moves([FactoredPiece(steps, inputs, torch.zeros(4)), FormedPiece(rest)])
    whole = torch.cat([torch.einsum("kro,kri->koi", steps, inputs).flatten(1), rest], 1)
    if scaled:
        moves, whole = moves.scaled(scale), whole * scale[:, None]
    stop = min(start + width, 24)
    torch.testing.assert_close(moves.reader(torch.tensor(rows))(start, stop), whole[rows, start:stop])
    torch.testing.assert_close(moves.combine(scale), scale @ whole)
