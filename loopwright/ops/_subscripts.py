"""Reads the subscripts of `einsum`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.ir import Tensor
from loopwright.ops._arguments import described

Labels = tuple[str, ...]
"""A label for each dimension: a letter, or under an ellipsis ..., "batch1", "batch0"."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def parse(subscripts: str, operands: Sequence[Any]) -> tuple[list[Labels], Labels]:
    """The labels of each operand, and those of the result. An operand needs only a shape."""
    if not isinstance(subscripts, str):
        raise LoopwrightError(
            f"subscripts must be a string such as 'ij,jk->ik', got {subscripts!r}."
        )
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(operands):
        raise LoopwrightError(f"{subscripts!r} needs {len(terms)} operands, got {len(operands)}.")

    inputs = [
        _labels(term, x.ndim - _letters(term)) for term, x in zip(terms, operands, strict=True)
    ]
    for term, labels, x in zip(terms, inputs, operands, strict=True):
        if len(labels) != x.ndim:
            what = described(x) if isinstance(x, Tensor) else f"the shape {x.shape}"
            raise LoopwrightError(f"{term!r} does not fit the dimensions of {what}.")

    batch = max(x.ndim - _letters(term) for term, x in zip(terms, operands, strict=True))
    uses = Counter(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in uses if uses[letter] == 1))
    output = _labels(right, batch)
    if batch and "..." not in right:
        raise LoopwrightError(
            f"the output of {subscripts!r} needs an ellipsis, as an operand has one."
        )
    for letter in filter(str.isalpha, right):
        if letter not in uses or right.count(letter) > 1:
            problem = "twice" if letter in uses else "but no operand does"
            raise LoopwrightError(f"the output of {subscripts!r} has {letter!r} {problem}.")
    return inputs, output


def _letters(term: str) -> int:
    return sum(map(str.isalpha, term))


def _labels(term: str, batch: int) -> Labels:
    """An ellipsis stands for `batch` dimensions, numbered from the last as they broadcast."""
    if (match := _TERM.fullmatch(term)) is None:
        raise LoopwrightError(f"{term!r} must be made of letters, and at most one '...'.")
    before, ellipsis, after = match.groups()
    return (*before, *(f"batch{n}" for n in reversed(range(batch)) if ellipsis), *after)
