"""Finds the built-in intrinsics, by name or by target."""

from __future__ import annotations

from functools import cache

from loopwright.errors import ScheduleError
from loopwright.schedule.intrinsics import dots, wmma
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.target import Target


@cache
def _built_in(name: str) -> Intrinsic | None:
    if product := wmma.MatrixProduct.named(name):
        return product.intrinsic
    return next((x for x in dots.all_dots() if x.name == name), None)


def is_built_in(intrinsic: Intrinsic) -> bool:
    """Whether it is one of ours, or a copy of one, such as a pickle gives."""
    own = _built_in(intrinsic.name)
    return own is intrinsic or (own is not None and own.digest == intrinsic.digest)


def intrinsic(name: str) -> Intrinsic:
    """Returns the built-in intrinsic of that name, such as "vpdpbusd_16", for `tensorize`."""
    if not isinstance(name, str) or not (found := _built_in(name)):
        listed = ", ".join(x.name for x in dots.all_dots())
        raise ScheduleError(f"there is no intrinsic named {name!r}. Those for CPUs are: {listed}.")
    return found


def intrinsics(target: Target | str | None = None) -> list[Intrinsic]:
    """Returns the built-in intrinsics that a CPU can run. By default, it is this CPU."""
    machine = Target(target)
    features = frozenset() if machine.gpu else machine.cpu.vector_features
    return [x for x in dots.all_dots() if features.issuperset(x.features)]
