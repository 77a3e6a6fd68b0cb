"""The bytes of docs/device-format.md: plans, requests and states are written here, and replies read."""

import enum
import hashlib
import struct
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedkeel.errors import Error

VERSION = 1
LOSSES = "cross_entropy", "mse", "bce"
MOST_LAYERS = 256
MOST_NUMBERS = 1 << 26
"""In any one tensor, in the parameters that train, and in those that do not."""

_ENVELOPE = struct.Struct("<4sIII")
_PLAN = struct.Struct("<5I12s")
_LAYER = struct.Struct("<16I2f4I")
_REQUEST = struct.Struct("<3Q6I13d")
_STATE = struct.Struct("<2QI5f")
_ADDRESS = struct.Struct("<3QI")
_REPLY = struct.Struct("<3Q4I3fI")

Shape = tuple[int, int, int]
Pair = tuple[int, int]
Reason = Literal["truncated", "oversized", "foreign", "version", "damaged", "stale", "malformed", "unprotected"]


class Kind(enum.IntEnum):
    LINEAR = 0
    CONVOLUTION = 1
    SCALE = 2
    MAX_POOL = 3
    AVERAGE_POOL = 4
    ADAPTIVE_POOL = 5
    DROPOUT = 6
    LEAKY_RELU = 7
    TANH = 8
    SIGMOID = 9
    CLAMP = 10
    ELU = 11
    GELU = 12
    SILU = 13
    HARDSWISH = 14


class Method(enum.IntEnum):
    DESCENT = 0
    LIPPAX_ADAPTIVE = 1


class Ask(enum.IntFlag):
    """A request's flags."""

    NOTHING = 0
    ADAM = 1
    NESTEROV = 2
    HALF_REPLY = 4
    HALF_STEPS = 8
    KEYS_BY_BATCH = 16
    WITHHOLD = 32


_IS_HALF, _IS_DEGRADED, _IS_WITHHELD, _IS_NOISED = 1, 2, 4, 8
_ABSENT, _TRAINED, _FROZEN = range(3)


class RejectedReply(Error):
    """Bytes that are not a reply to the request. `reason` is one word, for programs."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail


Slot = int | NDArray[np.float64] | None
"""Where a tensor that trains begins in the model's vector, or the numbers of one that is frozen."""


@dataclass(frozen=True, eq=False)
class Layer:
    """Shapes are channels, height and width. What `numbers` mean depends on the kind."""

    kind: Kind
    takes: Shape
    gives: Shape
    window: Pair = 1, 1
    stride: Pair = 1, 1
    padding: Pair = 0, 0
    dilation: Pair = 1, 1
    groups: int = 1
    numbers: tuple[float, float] = 0, 0
    weight: Slot = None
    bias: Slot = None


@dataclass(frozen=True)
class RowForm:
    """What a device's rows mean.

    Attributes:
        preprocessing: Any description of it, of which a plan has the hash.
        byte_scales: The scale and shift of a byte in each channel. Without any, inputs cannot be bytes.
    """

    preprocessing: bytes = b""
    byte_scales: Sequence[tuple[float, float]] = ()


_PLAIN_FLOATS = RowForm()


@dataclass(frozen=True)
class Plan:
    """A model as devices get it. `parameters` counts the numbers that train, whose values come with each request."""

    content: bytes = field(repr=False)
    id: int
    loss: str
    parameters: int
    inputs: int
    outputs: int

    @property
    def largest_reply(self) -> int:
        """In bytes. A back end need read no more."""
        return _ENVELOPE.size + _REPLY.size + 4 * self.parameters


@dataclass(frozen=True, kw_only=True)
class Request:
    """All of a request but its vectors, in the order of its bytes. Give either `steps` or `epochs`."""

    plan: int
    run: int
    key: int
    round: int
    method: Method = Method.DESCENT
    flags: Ask = Ask.NOTHING
    batch_size: int
    steps: int = 0
    epochs: int = 0
    lr: float
    pull: float = 0
    weight_decay: float = 0
    gradient_clip: float = 0
    momentum: float = 0
    beta1: float = 0
    beta2: float = 0
    decoupled_decay: float = 0
    noise_prior: float = 0
    decay: float = 0
    clip: float = 0
    noise: float = 0
    bound: float = 0


@dataclass(frozen=True)
class Figures:
    """What a device tells of its visit. `norm` is the residual's before any clipping, and `noise` its estimate."""

    rows: int
    steps: int
    loss: float
    norm: float
    noise: float


@dataclass(frozen=True)
class Reply:
    """`figures` is None if they were withheld. Numbers that are not finite are left for the round to reject.

    The residual may be a read-only view of the reply's bytes.
    """

    residual: NDArray[np.float32]
    degraded: bool
    figures: Figures | None
    size: int


def _sealed(magic: bytes, *parts: bytes) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([_ENVELOPE.pack(magic, VERSION, _ENVELOPE.size + sum(map(len, parts)), checksum), *parts])


def _floats(values: ArrayLike) -> bytes:
    return np.asarray(values, "<f4").tobytes()


def write_plan(layers: Sequence[Layer], loss: str, parameters: int, rows: RowForm = _PLAIN_FLOATS) -> Plan:
    records, frozen = bytearray(), bytearray()
    for layer in layers:
        slots: list[int] = []
        for slot in layer.weight, layer.bias:
            if isinstance(slot, np.ndarray):
                slots += _FROZEN, len(frozen) // 4
                frozen += _floats(slot)
            else:
                slots += (_ABSENT, 0) if slot is None else (_TRAINED, slot)
        geometry = *layer.takes, *layer.gives, *layer.window, *layer.stride, *layer.padding, *layer.dilation
        records += _LAYER.pack(layer.kind, *geometry, layer.groups, *layer.numbers, *slots)
    counts = len(layers), parameters, len(frozen) // 4, len(rows.byte_scales)
    head = _PLAN.pack(LOSSES.index(loss), *counts, hashlib.sha256(rows.preprocessing).digest()[:12])
    body = head + records + frozen + _floats(rows.byte_scales)
    digest = hashlib.sha256(body).digest()[:8]
    sizes = int(np.prod(layers[0].takes)), int(np.prod(layers[-1].gives))
    return Plan(_sealed(b"FKDP", digest, body), int.from_bytes(digest, "little"), loss, parameters, *sizes)


def write_request(request: Request, *vectors: ArrayLike) -> bytes:
    """The vectors are the model, and for `lippax_adaptive` then the server's last step."""
    return _sealed(b"FKDQ", _REQUEST.pack(*astuple(request)), *map(_floats, vectors))


def write_state(request: Request, visits: int, norms: Sequence[float]) -> bytes:
    """Only a simulation needs this and `read_state`. A real device keeps its state to itself."""
    return _sealed(b"FKDS", _STATE.pack(request.plan, request.run, visits, *norms))


def read_state(state: bytes) -> tuple[int, list[float]]:
    """The visits and the norms, from bytes that the runtime in this process has just written."""
    _, _, visits, *norms = _STATE.unpack_from(state, _ENVELOPE.size)
    return visits, norms


def _check_envelope(content: bytes, plan: Plan) -> None:
    size = len(content)
    if not b"FKDR".startswith(content[:4]):
        raise RejectedReply("foreign", "it does not begin as a reply does")
    if size < _ENVELOPE.size:
        raise RejectedReply("truncated", f"it has only {size} bytes")
    _, version, stated, checksum = _ENVELOPE.unpack_from(content)
    if version != VERSION:
        raise RejectedReply("version", f"it has version {version} of the format, and this server reads {VERSION}")
    if size > (most := min(stated, plan.largest_reply)):
        raise RejectedReply("oversized", f"it has {size:,} bytes, and should have at most {most:,}")
    if size < (least := max(stated, _ENVELOPE.size + _REPLY.size)):
        raise RejectedReply("truncated", f"it has {size:,} of its {least:,} bytes")
    if zlib.crc32(memoryview(content)[_ENVELOPE.size :]) != checksum:
        raise RejectedReply("damaged", "its checksum is wrong")


def is_addressed_to(content: bytes, request: Request) -> bool:
    """Whether it has this request's ids where a reply would. Nothing else is checked."""
    return content.startswith(_ADDRESS.pack(request.plan, request.run, request.key, request.round), _ENVELOPE.size)


def read_address(content: bytes, plan: Plan) -> tuple[int, int, int, int]:
    """The plan, run, key and round of the request that it answers. It raises `RejectedReply` unless it is whole."""
    _check_envelope(content, plan)
    return _ADDRESS.unpack_from(content, _ENVELOPE.size)


def read_reply(content: bytes, plan: Plan, request: Request) -> Reply:
    """Any bytes may be passed. It raises `RejectedReply` unless they answer this very request."""
    _check_envelope(content, plan)
    plan_id, run, key, round, flags, *told, numbers = _REPLY.unpack_from(content, _ENVELOPE.size)
    if (plan_id, run) != (request.plan, request.run):
        raise RejectedReply("foreign", f"it is for another {'run' if plan_id == request.plan else 'plan'}")
    if round != request.round:
        raise RejectedReply("stale", f"it is for round {round}, and not {request.round}")
    if key != request.key:
        raise RejectedReply("foreign", "it answers another device's request, or another visit's")
    known = _IS_DEGRADED | _IS_WITHHELD | _IS_NOISED | (_IS_HALF if Ask.HALF_REPLY in request.flags else 0)
    if flags & ~known:
        raise RejectedReply("malformed", f"it has flags that are unknown or were not asked for: {flags:#x}")
    dtype, begin = np.dtype("<f2" if flags & _IS_HALF else "<f4"), _ENVELOPE.size + _REPLY.size
    if numbers != plan.parameters or len(content) != begin + numbers * dtype.itemsize:
        raise RejectedReply("malformed", f"its residual does not have the model's {plan.parameters:,} numbers")
    if request.noise and not flags & _IS_NOISED:
        raise RejectedReply("unprotected", "it has no noise, though the request asked for that")
    figures = None if flags & _IS_WITHHELD or Ask.WITHHOLD in request.flags else Figures(*told)
    # A negative estimate would buy any weight.
    if figures and (figures.noise < 0 or figures.norm < 0 or not figures.rows or not figures.steps):
        raise RejectedReply("malformed", "it has no rows or steps, or a negative norm or noise estimate")
    if figures and request.steps not in (0, figures.steps):
        raise RejectedReply("malformed", f"it took {figures.steps:,} steps, and not {request.steps:,}")
    residual = np.frombuffer(content, dtype, offset=begin).astype(np.float32, copy=False)
    return Reply(residual, bool(flags & _IS_DEGRADED), figures, len(content))
