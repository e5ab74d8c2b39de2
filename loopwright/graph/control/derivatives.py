"""The derivatives of a region, from which those of branches and loops are made."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

from loopwright.graph.autodiff.modes import Forward, Tape
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.control.regions import ControlCall
from loopwright.graph.ir.node import Value, is_float
from loopwright.graph.ir.tracers import Tangents
from loopwright.graph.ops.views import reshape


def floats(values: Sequence[Any]) -> list[bool]:
    return [is_float(x.dtype) for x in values]


def filled(seeds: Tangents, values: Sequence[Value], chosen: Sequence[bool]) -> list[Value]:
    """Returns the `chosen` seeds, with zeros like the value for any that is None."""
    pairs = compress(zip(seeds, values, strict=True), chosen)
    return [zeros_like(x) if seed is None else seed for seed, x in pairs]


def spread(values: Sequence[Value], chosen: Sequence[bool], like: Sequence[Value]) -> Tangents:
    """Puts `values` in the `chosen` places, in the shapes of `like`, whose sizes they equal."""
    rest, pairs = iter(values), zip(chosen, like, strict=True)
    return [reshape(next(rest), x.shape) if is_chosen else None for is_chosen, x in pairs]


def pushed(
    call: ControlCall,
    position: int,
    operands: Sequence[Value],
    chosen: Sequence[bool],
    tangents: Sequence[Value],
) -> tuple[list[Value], list[Value]]:
    """Returns a region's outputs and their tangents, given those of the `chosen` operands."""
    mode, rest = Forward(), iter(tangents)
    pairs = zip(operands, chosen, strict=True)
    tracers = [mode.input(x, reshape(next(rest), x.shape)) if is_ else x for x, is_ in pairs]
    return mode.close(call.inlined(position, tracers))


def pulled(
    call: ControlCall,
    position: int,
    operands: Sequence[Value],
    chosen: Sequence[bool],
    cotangents: Tangents,
) -> list[Value]:
    """Returns the cotangents of a region's `chosen` operands, given those of its outputs."""
    tape, pairs = Tape(), zip(operands, chosen, strict=True)
    tracers: list[Any] = [tape.input(x) if is_chosen else x for x, is_chosen in pairs]
    outputs = call.inlined(position, tracers)
    tape.is_open = False
    seeds = zip(cotangents, outputs, strict=True)
    heads = [None if g is None else reshape(g, x.shape) for g, x in seeds]
    return tape.pull(outputs, heads, list(compress(tracers, chosen)))
