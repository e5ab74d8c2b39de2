"""Finds the built-in intrinsics, and turns any intrinsic into plain data and back."""

from __future__ import annotations

from functools import cache
from typing import Any

from loopwright.errors import ScheduleError
from loopwright.ir.program import Program
from loopwright.ir.stmt import CFunction
from loopwright.schedule.intrinsics import dots, wmma
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.target import Target


@cache
def _built_in() -> dict[str, Intrinsic]:
    return {x.name: x for x in (*dots.all_dots(), *wmma.all_products())}


def is_built_in(intrinsic: Intrinsic) -> bool:
    return _built_in().get(intrinsic.name) is intrinsic


def intrinsic(name: str) -> Intrinsic:
    """Returns the built-in intrinsic of that name, such as "vpdpbusd_16", for `tensorize`."""
    if not isinstance(name, str) or name not in _built_in():
        listed = ", ".join(x.name for x in dots.all_dots())
        raise ScheduleError(f"there is no intrinsic named {name!r}. Those for CPUs are: {listed}.")
    return _built_in()[name]


def intrinsics(target: Target | str | None = None) -> list[Intrinsic]:
    """Returns the built-in intrinsics that a CPU can run. By default, it is this CPU."""
    machine = Target(target)
    features = frozenset() if machine.gpu else machine.cpu.vector_features
    return [x for x in dots.all_dots() if features.issuperset(x.features)]


def encode(own: Intrinsic) -> dict[str, Any]:
    """Returns data for JSON. It has all that the generated code depends on."""
    if is_built_in(own):
        return {"intrinsic": own.name}
    code = own.implementation
    return {
        "intrinsic": own.name,
        "definition": Program([*own.inputs, own.output]).to_json(),
        "implementation": [code.name, code.library] if isinstance(code, CFunction) else code,
        "features": list(own.features),
        "ranges": [list(own.ranges.get(x, ())) for x in own.inputs],
    }


def decode(data: dict[str, Any]) -> Intrinsic:
    if "definition" not in data:
        return intrinsic(data["intrinsic"])
    *inputs, output = Program.from_json(data["definition"]).tensors
    code = data["implementation"]
    code = CFunction(*code) if isinstance(code, list) else code
    ranges = {x: (own[0], own[1]) for x, own in zip(inputs, data["ranges"], strict=True) if own}
    features = tuple(data["features"])
    return Intrinsic(data["intrinsic"], tuple(inputs), output, code, features, ranges)
