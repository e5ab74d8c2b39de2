"""Values on a GPU. Inside `with lw.cuda():`, each primitive that is applied to one runs there.

Copies are made when they are first needed, in either direction. A value never changes, so a copy
stays good.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from loopwright.dtypes import parse
from loopwright.errors import LoopwrightError
from loopwright.graph.graph import Graph
from loopwright.graph.ir.node import (
    KERNEL,
    Array,
    Kind,
    Node,
    Primitive,
    Shape,
    Traced,
    Type,
    Value,
    bind,
    input,
    type_of,
)
from loopwright.graph.nested import GraphCall
from loopwright.graph.ops.views import RESHAPE
from loopwright.runtime import ndarray
from loopwright.runtime.devices import Device, current_gpu

if TYPE_CHECKING:
    from loopwright.graph.runtime.executable import Executable

__all__ = ["OnDevice", "current_gpu", "is_for_gpu", "is_supported", "on_gpu", "on_host", "run"]

_KEPT = 1024  # compiled primitives, and numbers on a GPU


class OnDevice(Traced):
    """It has a `host` array that nothing will write, or `memory` on a GPU, or both."""

    __slots__ = ("_host", "_memory", "dtype", "shape")
    level = -1  # tapes and traces record first, and so need not know of devices

    def __init__(self, type: Type, host: Array | None = None, memory: Any = None) -> None:
        (self.shape, self.dtype), self._host, self._memory = type, host, memory

    def on_gpu(self, device: Device) -> Any:
        """What a kernel on `device` takes."""
        if self._memory is None or self._memory.device != device:
            self._memory = _uploaded(self.on_host(), device)
        memory = self._memory
        if memory.shape == self.shape:
            return memory
        interface = memory.__cuda_array_interface__ | {"shape": self.shape}
        return SimpleNamespace(__cuda_array_interface__=interface, dtype=self.dtype, owner=memory)

    def on_host(self) -> Array:
        """The elements, to read only."""
        if self._host is None:
            self._host = self._memory.numpy().reshape(self.shape)
        return np.broadcast_to(self._host, self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:  # type: ignore[override]
        return np.array(self.on_host(), dtype)

    def record(
        self, primitive: Primitive, operands: Sequence[Value], params: Mapping[str, Any]
    ) -> Value:
        if "call" in params:
            return self.record_call(primitive, params["call"], operands)[int(params["result"])]
        if (device := current_gpu()) is None:
            return bind(primitive, *map(on_host, operands), **params)
        if primitive is RESHAPE:
            return self._reshaped(primitive.infer(self, **params).shape)
        types = tuple(map(type_of, operands))
        # By its text, -0.0 is not 0.0.
        executable = _compiled(primitive, types, tuple(params.items()), repr(params))
        if executable is None:
            return _adopted(bind(primitive, *map(on_host, operands), **params))
        return run(executable, operands, device)[0]

    def record_call(
        self, primitive: Primitive, call: Any, operands: Sequence[Value]
    ) -> list[Value]:
        """What has been built already runs where it was built for."""
        if (device := current_gpu()) is None:
            return list(call(*map(on_host, operands)))
        if primitive is KERNEL and call.module is None:
            return run(_compiled_kernel(call), operands, device)
        if isinstance(call, GraphCall):
            return run(call.executable(is_for_gpu=True), operands, device)
        if primitive is KERNEL and call.module.signature.is_for_gpu:
            return list(map(_adopted, call(*(_argument(x, device) for x in operands))))
        return list(map(_adopted, call(*map(on_host, operands))))

    def _reshaped(self, shape: Shape) -> OnDevice:
        host = None if self._host is None else self._host.reshape(shape)
        return OnDevice(Type(shape, self.dtype), host, self._memory)


def is_for_gpu(args: Sequence[Any]) -> bool:
    """Whether a function of these should run on a GPU, though none of them may be there yet."""
    return current_gpu() is not None and any(map(_has_array, args))


def _has_array(x: Any) -> bool:
    if type(x) in (list, tuple):
        return any(map(_has_array, x))
    return bool(getattr(x, "shape", ())) and isinstance(getattr(x, "dtype", None), np.dtype)


def on_gpu(value: Any) -> Any:
    """An array on the host as a value for the current GPU, if there is one."""
    if type(value) is not np.ndarray or not value.ndim or current_gpu() is None:
        return value
    return OnDevice(type_of(value), value.copy()) if is_supported(value.dtype) else value


@functools.lru_cache(_KEPT)
@functools.lru_cache(256)
def is_supported(dtype: np.dtype[Any]) -> bool:
    """Whether a kernel can take it."""
    try:
        return bool(parse(dtype).numpy == dtype)
    except LoopwrightError:
        return False


def on_host(value: Any) -> Any:
    return value.on_host() if type(value) is OnDevice else value


def run(executable: Executable, operands: Sequence[Value], device: Device) -> list[Value]:
    """One that has parts for the CPU takes its operands from the host."""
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


@functools.lru_cache(_KEPT)
def _number(data: bytes, dtype: np.dtype[Any], device: Device) -> ndarray.NDArray:
    """A loop has the same few numbers in every turn, and each copy would wait for the GPU."""
    return ndarray.array(np.frombuffer(data, dtype).reshape(()), device)


@functools.lru_cache(_KEPT)
def _compiled(
    primitive: Primitive, types: Sequence[Type], params: Any, _text: Hashable
) -> Executable | None:
    """None where a GPU has nothing to do, or cannot do it."""
    inputs = _inputs(types)
    node = Node.of(primitive, inputs, dict(params))
    if primitive.kind is Kind.HOST or not all(x.size for x in (node, *inputs)):
        return None
    executable = Graph(inputs, node, primitive.name).compile("cuda")
    return executable if executable.is_all_on_gpu else None


@functools.lru_cache(_KEPT)
def _compiled_kernel(call: Any) -> Executable:
    inputs = _inputs([Type(x.shape, x.type.numpy) for x in call.inputs])
    return Graph(inputs, list(call.apply(inputs)), "kernel").compile("cuda")


def _inputs(types: Sequence[Type]) -> list[Node]:
    return [input(f"x{n}", *type) for n, type in enumerate(types)]
