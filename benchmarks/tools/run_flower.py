"""FedAvg in Flower 1.42's simulator, with one single-threaded Ray actor for each core.

Start it through `speed.py`, which switches off what Flower and Ray would send out.
"""

import os
from time import perf_counter

import flower_client
import plain
import workload as w
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from flwr.simulation import run_simulation

app = ServerApp()


class GivenCohorts(FedAvg):
    """A node plays whichever client it is told to, which spares Flower a node for every client."""

    def configure_train(self, server_round, arrays, config, grid):
        nodes, _ = sample_nodes(grid, w.COHORT, w.COHORT)
        return [
            Message(RecordDict({"arrays": arrays, "config": ConfigRecord({"client": client})}), node, "train")
            for node, client in zip(nodes, w.COHORTS[server_round - 1], strict=True)
        ]


@app.main()
def main(grid, context):
    net, marks = plain.build(), []
    strategy, start = GivenCohorts(fraction_evaluate=0), ArrayRecord(net.state_dict())
    result = strategy.start(grid, start, w.ROUNDS, evaluate_fn=lambda *_: marks.append(perf_counter()))
    net.load_state_dict(result.arrays.to_torch_state_dict())
    w.report(marks, plain.accuracy(net))


backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}, "init_args": {"num_cpus": os.cpu_count()}}
run_simulation(app, flower_client.app, w.COHORT, backend_config=backend)
