"""The clients of `run_flower.py`, in a module that its worker processes import once."""

from functools import cache

import plain
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()
network = cache(plain.build)


def train(message, context):
    torch.set_num_threads(1)
    net = network()
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    rows = plain.train(net, message.content["config"]["client"])
    reply = {"arrays": ArrayRecord(net.state_dict()), "metrics": MetricRecord({"num-examples": rows})}
    return Message(RecordDict(reply), reply_to=message)


app.train()(train)
