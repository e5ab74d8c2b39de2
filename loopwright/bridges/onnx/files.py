"""Parses a model, and reads its tensors as read-only arrays."""

from __future__ import annotations

import math
import os
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper

from loopwright.bridges.onnx.program import read_only
from loopwright.bridges.onnx.sources import ModelFiles, missing_path
from loopwright.bridges.onnx.wire import OWN_FILE, without_weights
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, valid_shape

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto


def load(source: ModelFiles | ModelProto) -> tuple[ModelProto, ModelFiles | None]:
    """Returns the model's message, and its files if it has any."""
    if isinstance(source, ModelProto):
        return _require_complete(source, "the model"), None
    if not isinstance(source, ModelFiles):
        raise LoopwrightError(
            f"expected a path, bytes or an onnx.ModelProto, got {type(source).__name__}."
        )
    if not len(content := memoryview(source.model.content)):
        raise LoopwrightError(f"{source.name} is empty.")
    try:
        return _require_complete(
            ModelProto.FromString(without_weights(content)), source.name
        ), source
    except (DecodeError, UnicodeDecodeError) as error:
        problem = f"{source.name} is not in ONNX's binary format, or is truncated."
        raise LoopwrightError(problem) from error


def _require_complete(model: ModelProto, what: str) -> ModelProto:
    if not model.graph.output:
        raise LoopwrightError(f"{what} has no graph with an output: it is damaged, or is not ONNX.")
    if not model.opset_import:
        raise LoopwrightError(f"{what} names no opset: it is truncated, or is older than opset 2.")
    return model


def numpy_type(code: int) -> np.dtype[Any]:
    """Returns the dtype of an ONNX element type, whether or not graphs support it."""
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise LoopwrightError(
            f"{code} is not an element type of ONNX {onnx.__version__}."
        ) from None


def to_array(tensor: TensorProto | SparseTensorProto, origin: ModelFiles | None) -> Array:
    """Returns a tensor as a read-only array. External data is a view of a file of `origin`."""
    is_sparse = isinstance(tensor, SparseTensorProto)
    name = tensor.values.name if isinstance(tensor, SparseTensorProto) else tensor.name
    try:
        return read_only(_sparse(tensor, origin) if is_sparse else _dense(tensor, origin))
    except (LoopwrightError, ValueError, TypeError, IndexError, MemoryError) as error:
        raise LoopwrightError(f"cannot read the tensor {name!r}: {error}") from error


def _dense(tensor: Any, origin: ModelFiles | None) -> Array:
    shape, dtype = valid_shape(list(tensor.dims)), numpy_type(tensor.data_type)
    is_external = tensor.data_location == TensorProto.EXTERNAL
    if not is_external and not tensor.HasField("raw_data"):
        return numpy_helper.to_array(tensor)
    bits = _bits(dtype)
    size = -(-math.prod(shape) * bits // 8)
    content = _external(tensor, origin, size) if is_external else tensor.raw_data
    if len(content) != size:
        raise LoopwrightError(f"{dtype}{list(shape)} takes {size} bytes, got {len(content)}.")
    if bits < 8:
        packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(content))
        return numpy_helper.to_array(packed)
    return np.frombuffer(content, dtype).reshape(shape)


def _bits(dtype: np.dtype[Any]) -> int:
    """Returns the bits that an element takes in a file: 4 for int4, which takes a byte in NumPy."""
    width = dtype.name.removeprefix("u").removeprefix("int").removeprefix("float").split("_")[0]
    return int(width) if width.isdigit() else 8 * dtype.itemsize


def _sparse(tensor: Any, origin: ModelFiles | None) -> Array:
    values, indices = _dense(tensor.values, origin), _dense(tensor.indices, origin)
    dense = np.zeros(valid_shape(list(tensor.dims)), values.dtype)
    if indices.min(initial=0) < 0 or indices.shape not in (values.shape, (values.size, dense.ndim)):
        raise LoopwrightError("it needs one place for each value, counted from 0.")
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def _external(tensor: TensorProto, origin: ModelFiles | None, size: int) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if origin is None:
        raise missing_path(location)
    memory = (origin.model if location == OWN_FILE else origin.external(location)).memory
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    if offset < 0 or length != size:
        raise LoopwrightError(f"it takes {size} bytes, got {length} at the offset {offset}.")
    if offset + size > memory.size:
        raise LoopwrightError(f"it ends at byte {offset + size}, but {location} has {memory.size}.")
    return memory[offset : offset + size]
