"""Turns a definition or a primitive into a public operator, which takes and returns tensors."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, Protocol, overload

import numpy as np

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.ir import Tensor, arith
from loopwright.ir.functions import FUNCTIONS
from loopwright.ops.definitions.extents import same
from loopwright.ops.definitions.namespace import Namespace, Value
from loopwright.ops.tensors import contractions, elementwise, indexing, moves, reductions, views
from loopwright.ops.tensors.lazy import AnyTensor, Lazy, store

_P = ParamSpec("_P")

_PRIMITIVES = SimpleNamespace(
    **{function.name: elementwise.function_of(op) for op, function in FUNCTIONS.items()},
    promote=elementwise.promote,
    cast=elementwise.cast,
    where=elementwise.where,
    reshape=views.reshape,
    transpose=views.transpose,
    broadcast_to=views.broadcast_to,
    windows=views.windows,
    strided_slice=indexing.strided_slice,
    gather=indexing.gather,
    arange=moves.arange,
    concatenate=moves.concatenate,
    pad=moves.pad,
    sum=functools.partial(reductions.reduce, te.sum),
    max=functools.partial(reductions.reduce, te.max),
    center=reductions.center,
    contract=contractions.contract,
    overlap_add=contractions.overlap_add,
)


class TensorOperator(Protocol[_P]):
    """A function from tensors to a tensor. The keyword `name` names the result."""

    @overload
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Tensor: ...
    @overload
    def __call__(self, *args: object, name: str, **kwargs: object) -> Tensor: ...


@overload
def on_tensors(
    function: Callable[Concatenate[Namespace, _P], Value], units_at_zero: bool = False
) -> TensorOperator[_P]: ...
@overload
def on_tensors(
    function: Callable[_P, Value], units_at_zero: bool = False
) -> TensorOperator[_P]: ...
def on_tensors(function: Callable[..., Value], units_at_zero: bool = False) -> Any:
    """Makes an operator of `function`, which may take `xp` first.

    The operator checks the arguments that are annotated as arrays, takes `name`, stores the result
    as a stage, and starts each error with its own name.

    `units_at_zero` reads an operand's axes of extent 1 at index 0, and not at the loop's variable.
    Both are right, so a new operator needs no choice. An old one must keep its own, since tuning
    logs find a program by its text.
    """
    title, signature = function.__name__, _public_signature(function)
    takes_xp = "xp" in inspect.signature(function).parameters

    @functools.wraps(function)
    def operator(*args: Any, name: str = title, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        given = signature.bind(*args, **kwargs)
        xp = SimpleNamespace(**vars(_PRIMITIVES), name=name, stage=functools.partial(_stage, name))
        try:
            for what, value in given.arguments.items():
                _require_as_annotated(signature.parameters[what], value)
            operands = map(_with_units_at_zero, given.args) if units_at_zero else given.args
            result = function(*[xp] * takes_xp, *operands, **given.kwargs)
            if isinstance(result, tuple):
                return tuple(store(part, f"{name}.{n}") for n, part in enumerate(result))
            return store(result, name)
        except LoopwrightError as error:
            error.args = (f"ops.{title}: {error}",)
            raise

    operator.__module__, operator.__qualname__ = "loopwright.ops", title  # where pickle finds it
    operator.__signature__ = signature  # type: ignore[attr-defined]
    return operator


def _public_signature(function: Callable[..., Value]) -> inspect.Signature:
    """Returns the signature of `function` without `xp`, with `name`, and in terms of tensors."""

    def retyped(annotation: str) -> str:
        return re.sub(r"\b(Array|AnyTensor|Lazy|Value)\b", "Tensor", annotation)

    own = inspect.signature(function)
    parameters = [
        x.replace(
            annotation="Tensor | Scalar" if x.annotation == "Value" else retyped(x.annotation)
        )
        for x in own.parameters.values()
        if x.name != "xp"
    ]
    keyword = inspect.Parameter.KEYWORD_ONLY
    name = inspect.Parameter("name", keyword, default=function.__name__, annotation="str")
    return inspect.Signature([*parameters, name], return_annotation=retyped(own.return_annotation))


def _require_as_annotated(parameter: inspect.Parameter, given: Any) -> None:
    wanted, what, values = parameter.annotation.split(" | "), parameter.name, [given]
    if wanted == ["Sequence[Tensor]"] or parameter.kind is parameter.VAR_POSITIONAL:
        if not isinstance(given, Sequence) or not given:
            raise LoopwrightError(f"expected a list of one tensor or more, got {given!r}.")
        what, values = f"each of the {what}", list(given)
    if "Tensor" not in wanted[0]:
        return
    takes_numbers = "Scalar" in wanted or "Operand" in wanted
    for value in values:
        if isinstance(value, np.ndarray):
            raise LoopwrightError(f"{what} must be a tensor, got an array. Wrap it in te.constant.")
        is_other = (value is None and "None" in wanted) or (
            takes_numbers and arith.is_operand(value)
        )
        if not (isinstance(value, Tensor) or is_other):
            raise LoopwrightError(f"{what} must be a tensor, got {value!r}.")


def _with_units_at_zero(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return Lazy(
        x.shape,
        lambda index: x(*(0 if same(n, 1) else i for n, i in zip(x.shape, index, strict=True))),
        x.name,
    )


def _stage(prefix: str, x: AnyTensor, name: str, layout: Sequence[int] | None = None) -> Lazy:
    """Implements `Namespace.stage`."""
    axes = list(range(x.ndim) if layout is None else layout)
    arranged = Lazy(
        tuple(x.shape[d] for d in axes),
        lambda i: x(*(i[axes.index(d)] if d in axes else 0 for d in range(x.ndim))),
    )
    stored = store(arranged, f"{prefix}.{name}")
    return Lazy(x.shape, lambda i: stored(*(i[d] for d in axes)), stored.name)
