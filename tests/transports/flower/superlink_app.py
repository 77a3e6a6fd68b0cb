"""A Flower app for cases_superlink.py. A node goes half of the way to its own point, unless it has a fault to show."""

import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.supercore.inflatable.inflatable_object import add_header_to_object_body

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid, context):
    from fedkeel.flower import Strategy

    folder = Path(context.run_config["folder"])
    while len(list(grid.get_node_ids())) < 4:
        time.sleep(0.5)
    strategy = Strategy("fedadam", server_lr=0.5, server_tau=0.1, fraction_evaluate=0.0, out=folder / "run")
    result = strategy.start(grid, ArrayRecord({"w": Array(np.array([1.0, -2.0, 0.5]))}), num_rounds=3, timeout=600)
    np.save(folder / "result.npy", result.arrays["w"].numpy())


@client.train()
def train(message, context):
    own, folder = context.node_config, Path(context.run_config["folder"])
    (folder / f"{own['name']}.id").write_text(str(context.node_id))
    w = Array((message.content["arrays"]["w"].numpy() + own["target"]) / 2)
    if message.content["config"]["server-round"] == 2:
        if own["name"] == "dies":
            (folder / "dying").touch()
            time.sleep(3600)
        if own["name"] == "garbles":
            # Such an array travels, but cannot be inflated. Flower starts a new process for the next message.
            Array.deflate = lambda array: add_header_to_object_body(b"no JSON", array)
    content = {"arrays": ArrayRecord({"w": w}), "metrics": MetricRecord({"num-examples": own["examples"]})}
    return Message(RecordDict(content), reply_to=message)
