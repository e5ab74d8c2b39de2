"""Rules that change which axes a product has. The reshapes that they add sink with the layouts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable

from loopwright.graph.ir.node import Kind, Node, Value, is_symbolic
from loopwright.graph.ops.moves import PAD
from loopwright.graph.ops.products import PRODUCT, contract, labels_of
from loopwright.graph.ops.views import BROADCAST, RESHAPE, WINDOWS, is_plain_reshape, reshape, runs


def merge_rows(node: Node) -> Value | None:
    """Merges two neighbouring axes of a product, such as batch and length, if one is symbolic.

    Its tiles then run across both, and only their product decides which schedule is best.
    """
    if node.primitive is not PRODUCT or not node.symbols:
        return None
    terms, values = labels_of(node.params["subscripts"]), (*node.operands, node)
    if set(terms[0]) & set(terms[1]) & set(terms[2]):
        return None
    extents = dict(zip(terms[0] + terms[1], values[0].shape + values[1].shape, strict=True))
    for a, b in (pair for term in terms[:2] for pair in itertools.pairwise(term)):
        users = [(x, term) for x, term in zip(values, terms, strict=True) if a in term or b in term]
        is_free = all(a + b in term and _is_stored(x) for x, term in users)
        if is_free and is_symbolic((extents[a], extents[b])):
            extents[a] *= extents[b]
            left, right, result = (term.replace(b, "") for term in terms)
            x, y = map(reshape, node.operands, ([extents[n] for n in own] for own in (left, right)))
            return reshape(contract(x, left, y, right, result), node.shape)
    return None


def _is_stored(x: Node) -> bool:
    """Whether `x` is in memory in any case, so that reshaping it is free."""
    return x.primitive is RESHAPE or (x.kind is not Kind.VIEW and x.primitive is not PAD)


def drop_unit_windows(node: Node) -> Value | None:
    """Makes a 1x1 convolution of symbolic size a plain product, whose pixels can then merge."""
    if node.primitive is not PRODUCT or (image := node.operands[0]).primitive is not WINDOWS:
        return None
    (x,), weights = image.operands, node.operands[1]
    left, right, result = labels_of(node.params["subscripts"])
    taps = set(left[x.ndim :])
    is_unit = all((window.taps, window.stride) == (1, 1) for window in image.params["windows"])
    if not (is_unit and image.symbols and taps.isdisjoint(result)):
        return None
    kept = {label: n for label, n in zip(right, weights.shape, strict=True) if label not in taps}
    if set(kept).intersection(left) <= set(result):  # nothing else is summed over
        return None
    return contract(x, left[: x.ndim], reshape(weights, [*kept.values()]), [*kept], result)


def share_repeats(node: Node) -> Value | None:
    """Lets a product read an operand that is repeated along a batch axis from the one copy.

    Grouped-query attention repeats each head of its keys and values for several heads of queries:

        product(q[9, s, d], reshape(broadcast(k[3, 1, t, d]))) -> product(q[3, 3, s, d], k[3, t, d])
    """
    if node.primitive is not PRODUCT:
        return None
    *terms, result = labels_of(node.params["subscripts"])
    for side, merged in enumerate(node.operands):
        if not is_plain_reshape(merged) or (wide := merged.operands[0]).primitive is not BROADCAST:
            continue
        (source,), other = wide.operands, node.operands[1 - side]
        narrow = (1,) * (wide.ndim - source.ndim) + source.shape
        for old, new in runs(wide.shape, merged.shape):
            label, kept = terms[side][new[0]], [d for d in old if narrow[d] == wide.shape[d]]
            repeats = math.prod(wide.shape[d] for d in old if d not in kept)
            is_batch = len(new) == 1 and label in result and label in terms[1 - side]
            if not is_batch or repeats == 1 or source.size * repeats != wide.size:
                continue
            extents: dict[Hashable, object] = {d: wide.shape[d] for d in old}
            for term, x in zip(terms, node.operands, strict=True):
                extents |= zip(term, x.shape, strict=True)
            parts = ((terms[side], kept), (terms[1 - side], old), (result, old))
            own, theirs, made = (_replaced(term, label, axes) for term, axes in parts)
            pairs = [(source, own), (other, theirs)][:: -1 if side else 1]
            (a, left), (b, right) = ((reshape(x, [extents[n] for n in y]), y) for x, y in pairs)  # type: ignore[misc]
            return reshape(contract(a, left, b, right, made), node.shape)
    return None


def _replaced(term: str, label: str, axes: list[int]) -> list[Hashable]:
    before, _, after = term.partition(label)
    return [*before, *axes, *after]
