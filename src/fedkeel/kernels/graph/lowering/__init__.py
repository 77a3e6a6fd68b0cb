"""PyTorch's basic operations as nodes. The rest are decomposed into these by PyTorch itself, or are left to it."""

from fedkeel.kernels.graph.lowering import arithmetic, indexing, layers, reductions
from fedkeel.kernels.graph.lowering.registry import Declined, lowering_of

__all__ = ["Declined", "arithmetic", "indexing", "layers", "lowering_of", "reductions"]
