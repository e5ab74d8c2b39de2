"""Values on a GPU. Inside `with lw.cuda():`, each primitive applied to one runs as a GPU kernel.

Data is copied to or from the GPU on first use. Values are immutable, so a copy never goes stale.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.dtypes import parse
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import KERNEL, Array, Kind, Primitive, Traced, Type, bind, type_of
from loopwright.graph.nested import GraphCall
from loopwright.graph.ops.views import RESHAPE
from loopwright.runtime import ndarray
from loopwright.runtime.devices import Device, current_gpu

_CACHE_SIZE = 1024  # of each cache below


class OnDevice(Traced):
    """A value that is held in an immutable `host` array, in GPU `memory`, or in both."""

    __slots__ = ("_host", "_memory", "dtype", "shape")
    level = -1  # below tracers and recordings, which therefore need not know about devices

    def __init__(self, type: Type, host: Array | None = None, memory: Any = None) -> None:
        (self.shape, self.dtype), self._host, self._memory = type, host, memory

    def on_gpu(self, device: Device) -> Any:
        """Returns the value as a kernel argument on `device`, uploading it if necessary."""
        if self._memory is None or self._memory.device != device:
            self._memory = _uploaded(self.on_host(), device)
        memory = self._memory
        if memory.shape == self.shape:
            return memory
        interface = memory.__cuda_array_interface__ | {"shape": self.shape}
        return SimpleNamespace(__cuda_array_interface__=interface, dtype=self.dtype, owner=memory)

    def on_host(self) -> Array:
        """Returns the elements as a read-only NumPy array."""
        if self._host is None:
            self._host = self._memory.numpy().reshape(self.shape)
        return np.broadcast_to(self._host, self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:  # type: ignore[override]
        return np.array(self.on_host(), dtype)

    def record(
        self, primitive: Primitive, operands: Sequence[G.Value], params: Mapping[str, Any]
    ) -> G.Value:
        if "call" in params:
            return self.record_call(primitive, params["call"], operands)[int(params["result"])]
        if (device := current_gpu()) is None:
            return bind(primitive, *map(on_host, operands), **params)
        if primitive is RESHAPE:
            result = primitive.infer(self, **params)
            host = None if self._host is None else self._host.reshape(result.shape)
            return OnDevice(result, host, self._memory)
        types = tuple(map(type_of, operands))
        # The key includes `repr(params)`, because -0.0 == 0.0.
        executable = _compiled(primitive, types, tuple(params.items()), repr(params))
        if executable is None:
            return _adopted(bind(primitive, *map(on_host, operands), **params))
        return run(executable, operands, device)[0]

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[G.Value]
    ) -> list[G.Value]:
        """Runs a call. A module that is already built runs on the target it was built for."""
        if (device := current_gpu()) is None:
            return list(call(*map(on_host, operands)))
        if primitive is KERNEL and call.module is None:
            return run(_compiled_kernel(call), operands, device)
        if isinstance(call, GraphCall):
            return run(call.executable(is_for_gpu=True), operands, device)
        if primitive is KERNEL and call.module.signature.is_for_gpu:
            return list(map(_adopted, call(*(_argument(x, device) for x in operands))))
        return list(map(_adopted, call(*map(on_host, operands))))


def is_for_gpu(args: Sequence[Any]) -> bool:
    """Whether a call should run on a GPU: one is current, and an argument is an array."""
    return current_gpu() is not None and any(map(_has_array, args))


def _has_array(x: Any) -> bool:
    if type(x) in (list, tuple):
        return any(map(_has_array, x))
    return bool(getattr(x, "shape", ())) and isinstance(getattr(x, "dtype", None), np.dtype)


def on_gpu(value: Any) -> Any:
    """Wraps a host array as an `OnDevice` if a GPU is current. Other values pass through."""
    if type(value) is not np.ndarray or not value.ndim or current_gpu() is None:
        return value
    return OnDevice(type_of(value), value.copy()) if is_supported(value.dtype) else value


@functools.lru_cache(_CACHE_SIZE)
def is_supported(dtype: np.dtype[Any]) -> bool:
    """Whether compiled kernels accept this dtype."""
    try:
        return bool(parse(dtype).numpy == dtype)
    except LoopwrightError:
        return False


def on_host(value: Any) -> Any:
    return value.on_host() if type(value) is OnDevice else value


def run(executable: G.Executable, operands: Sequence[G.Value], device: Device) -> list[G.Value]:
    """Runs `executable` for a GPU. If part of it runs on the CPU, operands come from the host."""
    if not executable.is_all_on_gpu:
        return list(map(_adopted, executable.run(list(map(on_host, operands)))))
    return list(map(_adopted, executable.run([_argument(x, device) for x in operands])))


def _argument(value: Any, device: Device) -> Any:
    return value.on_gpu(device) if type(value) is OnDevice else _uploaded(value, device)


def _adopted(result: Any) -> OnDevice:
    if isinstance(result, np.ndarray):
        return OnDevice(type_of(result), result if result.flags.owndata else result.copy())
    return OnDevice(Type(result.shape, parse(result.dtype).numpy), memory=result)


def _uploaded(array: Array, device: Device) -> ndarray.NDArray:
    if array.ndim:
        return ndarray.array(array, device)
    return _number(array.tobytes(), array.dtype, device)


@functools.lru_cache(_CACHE_SIZE)
def _number(data: bytes, dtype: np.dtype[Any], device: Device) -> ndarray.NDArray:
    """Uploads a scalar. It is cached, since loops reuse scalars and each upload has to wait."""
    return ndarray.array(np.frombuffer(data, dtype).reshape(()), device)


@functools.lru_cache(_CACHE_SIZE)
def _compiled(
    primitive: Primitive, types: Sequence[Type], params: Any, _text: Hashable
) -> G.Executable | None:
    """Compiles one primitive for the GPU. Returns None if it is empty or cannot run there."""
    inputs = _inputs(types)
    node = G.Node.of(primitive, inputs, dict(params))
    if primitive.kind is Kind.HOST or not all(x.size for x in (node, *inputs)):
        return None
    executable = G.Graph(inputs, node, primitive.name).compile("cuda")
    return executable if executable.is_all_on_gpu else None


@functools.lru_cache(_CACHE_SIZE)
def _compiled_kernel(call: Any) -> G.Executable:
    inputs = _inputs([Type(x.shape, x.type.numpy) for x in call.inputs])
    return G.Graph(inputs, list(call.apply(inputs)), "kernel").compile("cuda")


def _inputs(types: Sequence[Type]) -> list[G.Node]:
    return [G.input(f"x{n}", *type) for n, type in enumerate(types)]
