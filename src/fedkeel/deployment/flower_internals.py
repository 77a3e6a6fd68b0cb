"""All that rests on Flower's private parts, which is why its version is pinned. Check this file first on an upgrade."""

import hashlib
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import httpx
from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import ErrorCode
from flwr.common.serde import message_from_proto, message_to_proto, user_config_to_proto
from flwr.proto import control_pb2, fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, node_pb2, run_pb2
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.client import ProtobufClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedkeel.deployment.programs import LOOPBACK
from fedkeel.transports.sites.signatures import PrivateKey, PublicKey

Client = TypeVar("Client", bound=ProtobufClient)
NodeInfo = node_pb2.NodeInfo
Run = run_pb2.Run
Pieces = message_pb2.ObjectTree

HEARTBEAT_SECONDS = 15
"""The SuperLink takes a node for gone after twice this long without a heartbeat."""

# A message is announced before its pieces are there, and Flower would wait a second to look again.
_FIRST_PAUSE = 0.02
_TRIES_FOR_A_PIECE = 4
_TIMEOUT = httpx.Timeout(60, connect=10)


class TooLarge(Exception):
    """A message's pieces have passed the limit, and no more were fetched."""


def _client(kind: type[Client], address: str, tls: ssl.SSLContext, *interceptors: Any) -> Client:
    client = kind(f"https://{address}", interceptors=interceptors, verify=tls)
    client.close()
    # Flower's own would follow a redirect to any host, and would send loopback through a proxy.
    client._client = httpx.Client(verify=tls, timeout=_TIMEOUT, trust_env=not address.startswith(f"{LOOPBACK}:"))
    return client


def _retried(call: Callable[[Any], Any], request: Any) -> Any:
    for attempt in range(_TRIES_FOR_A_PIECE - 1):
        try:
            return call(request)
        except httpx.TransportError:
            time.sleep(attempt)
    return call(request)


def _has_code(failure: Exception, code: ApiErrorCode) -> bool:
    error = FlowerError.from_json(failure.response.text) if isinstance(failure, httpx.HTTPStatusError) else None
    return error is not None and error.code == code


def is_run_over(failure: Exception) -> bool:
    return _has_code(failure, ApiErrorCode.FLEET_RUN_STATUS_NOT_ALLOWED)


def is_key_turned_away(failure: Exception) -> bool:
    return _has_code(failure, ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED)


def app_refusal(reason: str) -> Error:
    return Error(ErrorCode.INVALID_FAB, reason)


class Fleet:
    """The calls of a SuperNode, without the one that fetches an app. They raise `httpx.HTTPError`."""

    def __init__(self, address: str, tls: ssl.SSLContext, key: PrivateKey) -> None:
        self._key = public_key_to_bytes(key.public_key())
        self._client = _client(FleetHttpClient, address, tls, NodeAuthHttpInterceptor(key, key.public_key()))
        self._node = node_pb2.Node()

    def close(self) -> None:
        self._client.close()

    def activate(self) -> int:
        request = fleet_pb2.ActivateNodeRequest(public_key=self._key, heartbeat_interval=HEARTBEAT_SECONDS)
        self._node.node_id = self._client.ActivateNode(request).node_id
        return self._node.node_id

    def deactivate(self, node_id: int) -> None:
        self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node_id))

    def heartbeat(self) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_SECONDS)
        self._client.SendNodeHeartbeat(request)

    def next_message(self) -> tuple[Message, Pieces] | None:
        """Without its content, which `whole` fetches."""
        got = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
        return (message_from_proto(got.messages_list[0]), got.message_object_trees[0]) if got.messages_list else None

    def run(self, run_id: int) -> Run:
        return self._client.GetRun(run_pb2.GetRunRequest(node=self._node, run_id=run_id)).run

    def whole(self, message: Message, pieces: Pieces, most_bytes: int) -> Message:
        place = self._node, message.metadata.run_id
        pull = calls.make_pull_object_fn_protobuf(partial(_retried, self._client.PullObject), *place)
        sizes = []

        def counted(piece: str) -> bytes:
            sizes.append(len(content := pull(piece)))
            if sum(sizes) > most_bytes:
                raise TooLarge
            return content

        return transfer.pull_and_inflate_object_from_tree(
            pieces,
            counted,
            calls.make_confirm_message_received_fn_protobuf(self._client.ConfirmMessageReceived, *place),
            return_type=Message,
            initial_backoff=_FIRST_PAUSE,
        )

    def send(self, message: Message) -> None:
        with objects.no_object_id_recompute():
            message.metadata.__dict__["_message_id"] = message.object_id
            pieces, tree = objects.get_all_nested_objects(message), objects.get_object_tree(message)
            head = message_to_proto(remove_content_from_message(message))
            got = self._client.PushMessages(
                fleet_pb2.PushMessagesRequest(node=self._node, messages_list=[head], message_object_trees=[tree])
            )
            push = calls.make_push_object_fn_protobuf(
                partial(_retried, self._client.PushObject), self._node, message.metadata.run_id, got.session_id
            )
            transfer.push_objects(pieces, push, object_ids_to_push=set(got.objects_to_push))


class Control:
    """The SuperLink's control API, on loopback. Flower's commands would each take seconds to start."""

    def __init__(self, port: int, tls: ssl.SSLContext) -> None:
        self._client = _client(ControlHttpClient, f"{LOOPBACK}:{port}", tls)

    def close(self) -> None:
        self._client.close()

    def register(self, name: str, key: PublicKey) -> None:
        self._client.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public_key_to_bytes(key), name=name))

    def nodes(self) -> dict[str, NodeInfo]:
        return {node.name: node for node in self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info}

    def runs(self) -> list[Run]:
        """The latest few, in the order in which they were submitted."""
        runs = self._client.ListRuns(control_pb2.ListRunsRequest()).run_dict.values()
        return sorted(runs, key=lambda run: run.pending_at)

    def start(self, bundle: bytes, config: dict[str, Any]) -> None:
        app = fab_pb2.Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        self._client.StartRun(control_pb2.StartRunRequest(fab=app, override_config=user_config_to_proto(config)))


def shorten_the_grids_pauses() -> None:
    """For the ServerApp's process. Its grid has no such option."""
    from flwr.superlink.grid import http_grid

    vars(http_grid)["pull_objects"] = partial(transfer.pull_objects, initial_backoff=_FIRST_PAUSE)
