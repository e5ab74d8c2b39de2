"""Compiles consecutive kernels into a segment, and gives each value between them its address."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from loopwright import dtypes
from loopwright.driver.sequences import ArgumentAddress, SequenceStep
from loopwright.graph.compile import memory
from loopwright.graph.compile.fusion import FusionGroup
from loopwright.graph.compile.kernels import KernelCompiler
from loopwright.graph.compile.memory import Lifetime
from loopwright.graph.compile.planning import KernelTask
from loopwright.graph.compile.programs import KernelProgram, title
from loopwright.graph.ir.node import CONSTANT, Array, Node
from loopwright.graph.ops.views import storage
from loopwright.graph.runtime.profile import KernelInfo
from loopwright.graph.runtime.segments import Segment, SegmentCode
from loopwright.ir import Buffer
from loopwright.ir.expr import index
from loopwright.runtime.ndarray import aligned_empty


class SegmentPlan(NamedTuple):
    """Consecutive kernels for one target, with the named nodes that go in and come out."""

    tasks: Sequence[KernelTask]
    inputs: Sequence[tuple[str, Node]]
    outputs: Sequence[tuple[str, Node]]


def compile_segment(
    name: str,
    plan: SegmentPlan,
    kernels: KernelCompiler,
    threads: int | None,
    advance: Callable[[KernelTask], None],
) -> Segment:
    """Compiles the kernels of `plan` and lays out their memory. It calls `advance` after each."""
    inputs, outputs = ([_buffer(*pair) for pair in named] for named in plan[1:])
    read, written = ([x for _, x in named] for named in plan[1:])
    addresses: dict[Hashable, ArgumentAddress] = dict(
        zip(map(storage, read + written), map(ArgumentAddress, inputs + outputs), strict=True)
    )
    liveness, calls, infos = _Liveness([x.group for x in plan.tasks], addresses), [], []
    for step, task in enumerate(plan.tasks):
        group, definition, _ = task
        keys, overwrites = liveness.add(step, group, definition)
        compiled, offsets = (
            kernels.compile(definition, overwrites),
            (x.offset for x in definition.arguments),
        )
        calls.append((compiled, list(zip_longest(keys, offsets, fillvalue=0))))
        infos.append(KernelInfo(title(group), definition.program.key, compiled.is_tuned))
        for x in (storage(x.node) for x in definition.arguments):
            if x.primitive is CONSTANT and x not in addresses:
                addresses[x] = ArgumentAddress(_aligned(x.params["array"]))
        advance(task)
    arena = memory.plan(liveness.lifetimes)
    addresses |= {key: ArgumentAddress(None, offset) for key, offset in arena.offsets.items()}
    variants: list[list[SequenceStep]] = [[] for _ in kernels.target.variants]
    for compiled, arguments in calls:
        own = [ArgumentAddress(addresses[x].base, addresses[x].offset + n) for x, n in arguments]
        for steps, (kernel, weights) in zip(variants, compiled.variants, strict=True):
            steps.append(SequenceStep(kernel, [*own, *map(ArgumentAddress, weights)]))
    code = SegmentCode(kernels.target, inputs, outputs, variants, arena.bytes, arena.peak)
    return Segment(name, read, written, code, infos, threads)


class _Liveness:
    """Finds the lifetime of each value in the arena, which is any that is not `external`."""

    def __init__(
        self, groups: Sequence[FusionGroup], external: Mapping[Hashable, ArgumentAddress]
    ) -> None:
        self._external = external
        self._last = {storage(x): n for n, group in enumerate(groups) for x in group.inputs}
        self._reused: dict[Node, Hashable] = {}  # the results that took over an argument's bytes
        self.lifetimes: dict[Hashable, Lifetime] = {}

    def add(
        self, step: int, group: FusionGroup, definition: KernelProgram
    ) -> tuple[list[Hashable], int | None]:
        """Adds a kernel. Returns its buffers' keys, and the argument that it overwrites, if any."""
        nodes = [x.node for x in definition.arguments]
        keys = [self._reused.get(x, x) for x in map(storage, nodes)]
        dying = (
            n
            for n, x in enumerate(nodes)
            if keys[n] in self.lifetimes and self._last[storage(x)] == step
            if x in memory.overwritable(group) and group.outputs[0] not in self._external
        )
        if (taken := next(dying, None)) is not None:
            result = group.outputs[0]
            self._reused[result] = key = keys[taken]
            self.lifetimes[key] = self.lifetimes[key]._replace(last=self._last[result])
            return [*keys, key], taken
        tensors = zip(definition.results, definition.program.outputs, strict=True)
        for n, (node, tensor) in enumerate(tensors):
            keys.append((step, n) if node is None else node)
            if keys[-1] not in self._external:
                size = int(np.prod(tensor.shape)) * tensor.type.bytes  # type: ignore[arg-type]
                self.lifetimes[keys[-1]] = Lifetime(size, step, self._last.get(node, step))  # type: ignore[arg-type]
        return keys, None


def _buffer(name: str, node: Node) -> Buffer:
    return Buffer(name, dtypes.parse(node.dtype), tuple(map(index, node.shape)))


def _aligned(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype, array.nbytes)
    copy[...] = array
    return copy
