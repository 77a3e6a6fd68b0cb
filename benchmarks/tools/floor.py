"""A floor is the time that a model's matrix products would take at the rate of one large product on all cores."""

import math
import timeit

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def _convolution(x, filters, bias, stride, padding, dilation, transposed, *_, out_shape):
    """Products with padding need not be computed, so they are not counted."""
    moved_over, positions = (out_shape, x) if transposed else (x, out_shape)
    sides = zip(moved_over[2:], positions[2:], filters[2:], stride, padding, dilation, strict=True)
    taps = (
        sum(0 <= at * step + tap * gap - pad < size for at in range(places) for tap in range(width))
        for size, places, width, step, pad, gap in sides
    )
    return 2 * x[0] * filters[0] * filters[1] * math.prod(taps)


def _convolution_backward(gradient, x, filters, *settings, out_shape):
    for_inputs, for_filters, _ = settings[-1]
    return (for_inputs + for_filters) * _convolution(x, filters, *settings, out_shape=gradient)


def flops_a_row(model, x, y):
    """In a training step."""
    aten = torch.ops.aten
    counts = {aten.convolution: _convolution, aten.convolution_backward: _convolution_backward}
    # The counter does not see into oneDNN's LSTM, nor into fused attention.
    torch.backends.mkldnn.enabled = False
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=counts) as counter:
        torch.nn.functional.cross_entropy(model(x), y).backward()
    torch.backends.mkldnn.enabled = True
    return counter.get_total_flops() / len(y)


def flops_a_second(side=2048):
    square = torch.randn(side, side)
    # Which of PyTorch's two libraries has the faster product depends on the processor.
    blocked = square.to_mkldnn()
    products = (lambda: square @ square), (lambda: torch.nn.functional.linear(blocked, blocked))
    return 2 * side**3 / min(min(timeit.repeat(product, number=1, repeat=4)) for product in products)
