"""The floor for one row of a workload."""

import json

import floor
import plain
import torch
import workload as w

flops = floor.flops_a_row(plain.build(), *(torch.from_numpy(part[:2]) for part in w.test_rows()))
rate = floor.flops_a_second()
print(json.dumps({"seconds": flops / rate, "rows": 1, "gflops": rate / 1e9}))
