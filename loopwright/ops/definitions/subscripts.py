"""Parses the subscripts of `einsum`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from loopwright.errors import LoopwrightError
from loopwright.ops.definitions.arguments import described
from loopwright.ops.definitions.namespace import Array, Labels

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def parse(subscripts: str, operands: Sequence[Array]) -> tuple[list[Labels], Labels]:
    """Returns the labels of each operand, and those of the result."""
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
            raise LoopwrightError(f"{term!r} does not fit the dimensions of {described(x)}.")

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
    """Splits `term` into labels. An ellipsis becomes `batch` of them: ..., "batch1", "batch0"."""
    if (match := _TERM.fullmatch(term)) is None:
        raise LoopwrightError(f"{term!r} must be made of letters, and at most one '...'.")
    before, ellipsis, after = match.groups()
    return (*before, *(f"batch{n}" for n in reversed(range(batch)) if ellipsis), *after)
