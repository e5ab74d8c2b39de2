"""Implements `wrap`, which makes a kernel or a graph into a differentiable PyTorch function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from loopwright import te
from loopwright.bridges.torch.layouts import DTYPES
from loopwright.errors import LoopwrightError
from loopwright.graph import Executable, Graph
from loopwright.graph.ir.node import Array, Primitive, Traced, Value
from loopwright.graph.wrapping import Wrapped
from loopwright.runtime import Module
from loopwright.runtime.dlpack import host_view


def wrap(
    source: Graph | Executable | Module | Sequence[te.Tensor] | Callable[..., Any],
) -> Callable[..., Any]:
    """Returns `source` as a function of PyTorch tensors that autograd can differentiate.

    `source` is a `Graph`, an `Executable`, a compiled module, a list of tensors such as
    `lw.compile` takes, or a function from tensors to tensors. Derivatives of any order are compiled
    when they are first needed. Contiguous tensors on the CPU go in and out with no copy.
    """
    inner = Wrapped(source)
    if inner.has_effects:
        raise LoopwrightError(
            f"{inner.name} communicates, and autograd would leave out the derivatives that one "
            "rank has no use for.\n  Use loopwright.numpy.wrap, or torch.distributed."
        )

    def function(*args: Any, **named: Any) -> Any:
        results = _tensors(inner([_Tensor(x) for x in inner.arranged(args, named)]))
        return results[0] if len(results) == 1 else results

    function.__name__ = function.__qualname__ = inner.name
    return function


class _Tensor(Traced):
    """A PyTorch tensor as a traced value. Calls on it, and their derivatives, go to autograd."""

    def __init__(self, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise LoopwrightError(f"expected a tensor, got {type(tensor).__name__}.")
        if not (tensor.is_cpu and tensor.dtype in DTYPES and tensor.layout is torch.strided):
            raise LoopwrightError(
                "expected a dense tensor of real numbers or bools on the CPU, got a "
                f"{tensor.layout} one of {tensor.dtype} on {tensor.device}."
            )
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), DTYPES[tensor.dtype]

    def record_call(self, primitive: Primitive, call: Any, operands: Sequence[Any]) -> list[Value]:
        return list(map(_Tensor, _Call.apply(call, *_tensors(operands))))  # type: ignore[no-untyped-call]


class _Call(torch.autograd.Function):
    """The autograd function for one call of a kernel or a graph."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = tuple(map(_tensor, call(*map(_array, tensors))))
        ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        operands, wanted = _values(ctx.saved_tensors), ctx.needs_input_grad[1:]
        if all(g is None for g in cotangents):
            return (None,) * (1 + len(operands))
        return None, *_tensors(ctx.call.vjp(_values(cotangents), operands, (), wanted))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        return _tensors(ctx.call.jvp(_values(tangents), _values(ctx.saved_tensors), ()))


def _values(tensors: Sequence[Any]) -> list[Any]:
    return [None if x is None else _Tensor(x) for x in tensors]


def _tensors(values: Sequence[Any]) -> tuple[Any, ...]:
    """Unwraps values to tensors. Some may be arrays, which a call with no operands returns."""
    return tuple(
        x.tensor if isinstance(x, _Tensor) else x if x is None else _tensor(x) for x in values
    )


def _array(tensor: torch.Tensor) -> Array:
    plain = tensor.detach().resolve_neg()
    if not plain.data_ptr():  # it is empty, or PyTorch knows that it is all zeros
        plain = torch.zeros(plain.shape, dtype=plain.dtype)
    return host_view(plain)


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)
