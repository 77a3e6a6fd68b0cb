"""The time that a row's matrix products would take at the rate of one large product on all cores."""

import json
import timeit

import plain
import torch
import workload as w
from torch.utils.flop_counter import FlopCounterMode

# The counter does not see into oneDNN's LSTM.
torch.backends.mkldnn.enabled = w.MODEL != "lstm"
x, y = (torch.from_numpy(part[:1]) for part in w.test_rows())
with FlopCounterMode(display=False) as counter:
    torch.nn.functional.cross_entropy(plain.build()(x), y).backward()
torch.backends.mkldnn.enabled = True

side = 2048
square = torch.randn(side, side)
# Which of PyTorch's two libraries has the faster product depends on the processor.
blocked = square.to_mkldnn()
products = (lambda: square @ square), (lambda: torch.nn.functional.linear(blocked, blocked))
rate = 2 * side**3 / min(min(timeit.repeat(product, number=1, repeat=4)) for product in products)
print(json.dumps({"seconds": counter.get_total_flops() / rate, "rows": 1, "gflops": rate / 1e9}))
