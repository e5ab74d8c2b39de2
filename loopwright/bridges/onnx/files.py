"""Reads a model's file, and its tensors as read-only arrays."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper

from loopwright.errors import LoopwrightError
from loopwright.files import as_path
from loopwright.graph.ir.node import Array, valid_shape

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer. Fetch the file itself with `git lfs pull`."


def load(source: Source) -> tuple[ModelProto, Path | None]:
    """Returns the model, and its path if it came from a file."""
    if isinstance(source, ModelProto):
        return _require_complete(source, "the model"), None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the model"), None
    if not isinstance(source, str | os.PathLike):
        raise LoopwrightError(
            f"expected a path, bytes or an onnx.ModelProto, got {type(source).__name__}."
        )
    path = as_path(source)
    try:
        if path.exists() and not path.is_file():
            raise LoopwrightError(f"cannot read {path}: it is not a regular file.")
        return _parse(path.read_bytes(), str(path)), path
    except OSError as error:
        raise LoopwrightError(f"cannot read {path}: {error.strerror}.") from error


def _parse(content: bytes, what: str) -> ModelProto:
    if not content:
        raise LoopwrightError(f"{what} is empty.")
    if content.startswith(_LFS_POINTER):
        raise LoopwrightError(f"{what} {_LFS_ADVICE}")
    try:
        return _require_complete(ModelProto.FromString(content), what)
    except (DecodeError, UnicodeDecodeError) as error:
        raise LoopwrightError(f"{what} is not in ONNX's binary format, or is truncated.") from error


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


def read_only(array: Array) -> Array:
    """Returns a read-only view, which a graph takes as a constant without copying it."""
    view = array.view()
    view.flags.writeable = False
    return view


def to_array(tensor: TensorProto | SparseTensorProto, origin: Path | None) -> Array:
    """Returns a tensor as a read-only array. External data is found beside the file `origin`."""
    is_sparse = isinstance(tensor, SparseTensorProto)
    name = tensor.values.name if isinstance(tensor, SparseTensorProto) else tensor.name
    try:
        return read_only(_sparse(tensor, origin) if is_sparse else _dense(tensor, origin))
    except (LoopwrightError, ValueError, TypeError, IndexError, MemoryError) as error:
        raise LoopwrightError(f"cannot read the tensor {name!r}: {error}") from error


def _dense(tensor: Any, origin: Path | None) -> Array:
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
        packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=content)
        return numpy_helper.to_array(packed)
    return np.frombuffer(content, dtype).reshape(shape)


def _bits(dtype: np.dtype[Any]) -> int:
    """Returns the bits that an element takes in a file: 4 for int4, which takes a byte in NumPy."""
    width = dtype.name.removeprefix("u").removeprefix("int").removeprefix("float").split("_")[0]
    return int(width) if width.isdigit() else 8 * dtype.itemsize


def _sparse(tensor: Any, origin: Path | None) -> Array:
    values, indices = _dense(tensor.values, origin), _dense(tensor.indices, origin)
    dense = np.zeros(valid_shape(list(tensor.dims)), values.dtype)
    if indices.min(initial=0) < 0 or indices.shape not in (values.shape, (values.size, dense.ndim)):
        raise LoopwrightError("it needs one place for each value, counted from 0.")
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def _external(tensor: TensorProto, origin: Path | None, size: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if origin is None:
        raise LoopwrightError(f"its data is in the file {location!r}. Pass the model's path.")
    relative, root = as_path(location), Path(os.path.realpath(origin.parent))
    path = Path(os.path.realpath(root / relative))
    # In a model hub's cache, the model and its data are both links into one other folder.
    is_own = path.is_relative_to(root) or path.parent == Path(os.path.realpath(origin)).parent
    if relative.is_absolute() or ".." in relative.parts or not is_own:
        raise LoopwrightError(
            f"its data, {location!r}, leads outside the model's folder. Copy the file into {root}."
        )
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    if offset < 0 or length != size:
        raise LoopwrightError(f"it takes {size} bytes, got {length} at the offset {offset}.")
    try:
        if not path.is_file():
            raise LoopwrightError(f"the file of its data, {path}, is missing.")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise LoopwrightError(f"{path} {_LFS_ADVICE}")
            if offset + size > (total := path.stat().st_size):
                raise LoopwrightError(f"it ends at byte {offset + size}, but {path} has {total}.")
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise LoopwrightError(f"{path}: {error.strerror}.") from error
