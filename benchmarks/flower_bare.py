"""The yardstick of flower_rounds.py: a Flower app whose clients import PyTorch and send the model back untrained."""

import json
import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    return Message(
        RecordDict({"arrays": ArrayRecord(message.content["arrays"].to_torch_state_dict())}), reply_to=message
    )


@server.main()
def main(grid, context):
    config, seconds = context.run_config, []
    for _ in range(config["rounds"]):
        began, model = time.perf_counter(), RecordDict({"arrays": ArrayRecord({"x": torch.randn(config["size"])})})
        awaited = set(grid.push_messages([Message(model, node, "train") for node in grid.get_node_ids()]))
        # As often as fedkeel looks. Flower's send_and_receive looks every 3 s, which would flatter the comparison.
        while awaited:
            time.sleep(0.5)
            for reply in grid.pull_messages(awaited):
                assert not reply.has_error(), reply.error
                awaited.remove(reply.metadata.reply_to_message_id)
        seconds.append(time.perf_counter() - began)
    Path(config["out"]).write_text(json.dumps(seconds))
