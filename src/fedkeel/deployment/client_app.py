"""The ClientApp. Flower starts a process for each message, so this imports little and asks the site's worker."""

import traceback
from multiprocessing.connection import Client

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedkeel.deployment.payload import unwrapped, wrapped

app = ClientApp()


@app.query()
def forward(message: Message, context: Context) -> Message:
    try:
        with Client(str(context.node_config["worker"]), "AF_UNIX") as worker:
            worker.send_bytes(unwrapped(message.content))
            answer = worker.recv_bytes()
    except Exception:
        # Flower would send the exception's text to the coordinator.
        traceback.print_exc()
        answer = b""
    return Message(wrapped(answer), reply_to=message)
