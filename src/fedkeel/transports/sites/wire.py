"""A message as bytes: the length of a JSON header, that header, and tensors in the safetensors format."""

import json
from collections.abc import Mapping
from typing import TypeVar

import safetensors.torch
import torch
from torch import Tensor

from fedkeel.data.agreement import Strict

Tensors = Mapping[str, Tensor]

_LENGTH_BYTES = 4
_INDEX_LENGTH_BYTES = 8
_BYTES_TO_DESCRIBE_A_TENSOR = 256


class Malformed(ValueError):
    """A message is not what it has to be. Its text never quotes the message."""


Message = Strict
MessageT = TypeVar("MessageT", bound=Message)


def pack(header: Message, tensors: Tensors) -> bytes:
    text = header.model_dump_json().encode()
    copies = {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    return len(text).to_bytes(_LENGTH_BYTES) + text + safetensors.torch.save(copies)


def parsed(kind: type[MessageT], text: str | bytes) -> MessageT:
    try:
        return kind.model_validate_json(text)
    except ValueError as failure:
        raise Malformed(f"it is no {kind.__name__}") from failure


def _header_end(message: bytes) -> int:
    return _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES])


def header_of(kind: type[MessageT], message: bytes) -> MessageT:
    return parsed(kind, message[_LENGTH_BYTES : _header_end(message)])


def tensors_of(message: bytes) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(message[_header_end(message) :])
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as failure:
        raise Malformed("its tensors cannot be read") from failure


def with_header(message: bytes, header: Message) -> bytes:
    text = header.model_dump_json().encode()
    return len(text).to_bytes(_LENGTH_BYTES) + text + message[_header_end(message) :]


def tensor_names(message: bytes) -> list[str]:
    """Of a message that is well formed, without loading its tensors."""
    start = _header_end(message) + _INDEX_LENGTH_BYTES
    length = int.from_bytes(message[start - _INDEX_LENGTH_BYTES : start], "little")
    return sorted(json.loads(message[start : start + length]))


def conformed(tensors: Tensors, form: Tensors) -> dict[str, Tensor]:
    """The tensors in the order of `form` and on its devices, if they have just its names, shapes and types."""
    if tensors.keys() != form.keys():
        raise Malformed("it has other tensors than were asked for")
    for name, like in form.items():
        if (tensors[name].shape, tensors[name].dtype) != (like.shape, like.dtype):
            raise Malformed(f"{name} is not {like.dtype} of shape {list(like.shape)}")
    return {name: tensors[name].to(like.device) for name, like in form.items()}


def packed_size(form: Tensors) -> int:
    """No less than what tensors of this form take in a message."""
    return sum(like.nbytes + 6 * len(name) + _BYTES_TO_DESCRIBE_A_TENSOR for name, like in form.items())
