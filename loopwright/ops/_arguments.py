"""Checks what operators are given, and puts the operator's name on whatever goes wrong."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.ir import Tensor

Axes = int | Sequence[int] | None

_P = ParamSpec("_P")
_R = TypeVar("_R")


def checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes an operator: parameters annotated as tensors must be, and errors start with its name.

    Where one operator calls another, the error names the one that the user called.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def operator(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        given = signature.bind(*args, **kwargs).arguments
        try:
            for what, value in given.items():
                _require_as_annotated(signature.parameters[what], value)
            return function(*args, **kwargs)
        except LoopwrightError as error:
            cause = re.sub(r"^ops\.\w+: ", "", str(error))
            error.args = (f"ops.{function.__name__}: {cause}",)
            raise

    return operator


def _require_as_annotated(parameter: inspect.Parameter, given: Any) -> None:
    wanted, is_many = parameter.annotation, parameter.kind is parameter.VAR_POSITIONAL
    if wanted == "Tensor" or (wanted == "Tensor | None" and given is not None):
        for value in given if is_many else [given]:
            require_tensor(value, "each of the " * is_many + parameter.name)


def require_tensor(value: object, what: str) -> None:
    """Refuses anything else. `what` names it in the error."""
    if isinstance(value, np.ndarray):
        raise LoopwrightError(f"{what} must be a tensor, got an array. Wrap it in te.constant.")
    if not isinstance(value, Tensor):
        raise LoopwrightError(f"{what} must be a tensor, got {value!r}.")


def require_rank(x: Tensor, least: int, layout: str, most: int | None = None) -> None:
    """`layout` says what the dimensions should mean, as in "(out, in)"."""
    if x.ndim < least or (most is not None and x.ndim > most):
        raise LoopwrightError(f"{described(x)} must have the dimensions {layout}.")


def described(x: Tensor) -> str:
    """A tensor as errors speak of it."""
    return f"{x.name} of shape {x.shape}"


def listed(value: object) -> tuple[Any, ...]:
    """The items of a sequence, or else `value` alone."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(value) if isinstance(value, list | tuple | range) else (value,)


def integer(value: object, what: str, least: int | None = None) -> int:
    """`value` as an int, if it is an integer and no bool. `what` names it in the error."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise LoopwrightError(f"{what} must be an integer, got {value!r}.")
    if least is not None and value < least:
        raise LoopwrightError(f"{what} must be at least {least}, got {value}.")
    return int(value)


def one_axis(axis: int, rank: int) -> int:
    """The position of `axis`, which may count from the end."""
    if not -rank <= (position := integer(axis, "an axis")) < rank:
        raise LoopwrightError(f"axis {axis} is out of range for {rank} dimensions.")
    return position % rank


def some_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """The positions of `axes`, in the order given. None stands for all of them."""
    positions = tuple(
        one_axis(axis, rank) for axis in listed(range(rank) if axes is None else axes)
    )
    if len(set(positions)) < len(positions):
        raise LoopwrightError(f"the axes {axes} name one dimension twice.")
    return positions


def per_dimension(value: object, rank: int, what: str) -> tuple[Any, ...]:
    """One item for each of `rank` dimensions. A single one serves them all."""
    if len(items := listed(value)) not in (1, rank):
        raise LoopwrightError(
            f"{what} needs one value, or one for each of {rank} dimensions, got {value!r}."
        )
    return items if len(items) == rank else items * rank


def integers(value: object, rank: int, what: str, least: int) -> tuple[int, ...]:
    """An integer for each of `rank` dimensions. A single one serves them all."""
    return tuple(integer(item, what, least) for item in per_dimension(value, rank, what))
