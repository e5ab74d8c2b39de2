"""Leaves a model's weights where they are in its file, by rewriting the message around them.

Protobuf would copy each of them twice. So the `raw_data` of a large tensor is replaced by a
reference to external data, at its offset in the model's own file.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx import StringStringEntryProto, TensorProto

OWN_FILE = "\0"
"""The location in those references. No file has this name."""

_LARGE = 4096  # bytes; a smaller message is left as it is
_RAW_DATA = "tensor", 9
# The fields that lead to tensors, by the kind of message and the field's number.
_NESTED = {
    ("model", 7): "graph",
    ("graph", 1): "node",
    ("graph", 5): "tensor",
    ("node", 5): "attribute",
    ("attribute", 5): "tensor",
    ("attribute", 6): "graph",
}
_EXTERNAL_DATA = 13


def without_weights(content: memoryview) -> bytes:
    """Returns the serialized model. If it is malformed, that is left for protobuf to report."""
    try:
        return _rewritten(content, 0, len(content), "model")
    except (IndexError, KeyError, RecursionError):
        return bytes(content)


def _rewritten(content: memoryview, begin: int, end: int, kind: str) -> bytes:
    fields, parts = list(_fields(content, begin, end)), list[bytes | memoryview]()
    numbers = [number for number, *_ in fields]
    is_plain = numbers.count(_RAW_DATA[1]) == 1 and _EXTERNAL_DATA not in numbers
    reference = b""  # goes last, where it overrides a `data_location` of the default
    for number, start, value, stop in fields:
        if stop - value >= _LARGE and (kind, number) in _NESTED:
            inner = _rewritten(content, value, stop, _NESTED[kind, number])
            parts += _varint(number << 3 | 2), _varint(len(inner)), inner
        elif stop - value >= _LARGE and (kind, number) == _RAW_DATA and is_plain:
            entries = {"location": OWN_FILE, "offset": str(value), "length": str(stop - value)}
            listed = [StringStringEntryProto(key=key, value=x) for key, x in entries.items()]
            tensor = TensorProto(external_data=listed, data_location=TensorProto.EXTERNAL)
            reference = tensor.SerializeToString()
        else:
            parts.append(content[start:stop])
    return b"".join([*parts, reference])


def _fields(content: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields each field's number, and where it starts, where its value does, and where it stops."""
    while at < end:
        tag, value = _read_varint(content, at)
        if tag & 7 in (0, 2):
            number, after = _read_varint(content, value)
            value, stop = (after, after + number) if tag & 7 else (value, after)
        else:
            stop = value + {1: 8, 5: 4}[tag & 7]
        if stop > end:
            raise IndexError(stop)
        yield tag >> 3, at, value, stop
        at = stop


def _read_varint(content: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for n in range(10):
        number |= (content[at + n] & 127) << 7 * n
        if content[at + n] < 128:
            return number, at + n + 1
    raise IndexError(at)


def _varint(number: int) -> bytes:
    return bytes([number & 127 | 128]) + _varint(number >> 7) if number > 127 else bytes([number])
