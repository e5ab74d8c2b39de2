"""A run of kernels as one native function, over one arena."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from loopwright import dtypes
from loopwright.driver import CompiledModule
from loopwright.driver.sequences import Place, Step, sequence
from loopwright.graph.compile import memory
from loopwright.graph.compile.fusion import Group, storage
from loopwright.graph.compile.kernels import Compiled, Kernels
from loopwright.graph.compile.memory import Lifetime
from loopwright.graph.compile.planning import Task
from loopwright.graph.compile.programs import Definition, title
from loopwright.graph.ir.node import CONSTANT, Array, Node, as_list
from loopwright.graph.runtime.outputs import Allocator
from loopwright.ir import Buffer
from loopwright.ir.expr import index
from loopwright.runtime.ndarray import aligned_empty
from loopwright.target import Target

Named = Sequence[tuple[str, Node]]


class Launch(NamedTuple):
    """What a person, or the tuner, wants to know of one call of a kernel."""

    title: str
    key: str  # of its program
    is_tuned: bool


class Run(NamedTuple):
    """Kernels in a row. Its inputs and outputs, or what they are reshapes of, are stored."""

    tasks: Sequence[Task]
    inputs: Named
    outputs: Named

    @property
    def target(self) -> Target:
        return self.tasks[0].target


class Segment:
    """A run, compiled. `advance` hears of each kernel that is done."""

    def __init__(
        self,
        name: str,
        run: Run,
        kernels: Kernels,
        threads: int | None,
        advance: Callable[[Task], None],
    ) -> None:
        tasks, inputs, outputs = run
        self.name, self.target, self._threads = name, kernels.target, threads
        self.inputs, self.outputs = ([x for _, x in named] for named in (inputs, outputs))
        self._buffers = [[_buffer(*pair) for pair in named] for named in (inputs, outputs)]
        homes: dict[Hashable, Place] = dict(
            zip(
                map(storage, self.inputs + self.outputs),
                map(Place, self._buffers[0] + self._buffers[1]),
                strict=True,
            )
        )
        lives = _Lives([x.group for x in tasks], homes)
        calls: list[tuple[Compiled, list[tuple[Hashable, int]]]] = []
        self.launches: list[Launch] = []
        for step, task in enumerate(tasks):
            group, definition, _ = task
            keys, overwrites = lives.of(step, group, definition)
            offsets = (x.offset for x in definition.arguments)
            places = list(zip_longest(keys, offsets, fillvalue=0))
            calls.append((kernels.compile(definition, overwrites), places))
            self.launches.append(
                Launch(title(group), definition.program.key, calls[-1][0].is_tuned)
            )
            for x in (storage(x.node) for x in definition.arguments):
                if x.primitive is CONSTANT and x not in homes:
                    homes[x] = Place(_aligned(x.params["array"]))
            advance(task)
        arena = memory.plan(lives.lifetimes)
        self.arena_bytes, self.live_bytes = arena.bytes, arena.peak
        homes |= {key: Place(None, offset) for key, offset in arena.offsets.items()}
        self._calls = [
            (compiled, [Place(homes[key].base, homes[key].offset + more) for key, more in places])
            for compiled, places in calls
        ]
        self._allocators = list(map(Allocator, self.outputs))
        self.module = self.linked(name)

    def linked(self, name: str, clock: Array | None = None) -> CompiledModule:
        variants = []
        for n, target in enumerate(self.target.variants):
            steps = [
                Step(compiled.variants[n][0], [*places, *map(Place, compiled.variants[n][1])])
                for compiled, places in self._calls
            ]
            inputs, outputs = self._buffers
            layout = inputs, outputs, steps, self.arena_bytes, target
            variants.append([sequence(name, *layout, f"loopwright_graph{n}", clock)])
        return CompiledModule(variants, self.target).with_threads(self._threads)

    def __call__(self, *arrays: Any) -> list[Any]:
        if self.target.gpu:  # the results are then of the inputs' library, and on their device
            return as_list(self.module(*arrays))
        results = self._allocated()
        self.module(*arrays, *results)
        return results

    def timed(self, *arrays: Any) -> tuple[list[Array], Array]:
        """The results, and the seconds that each kernel took."""
        (module, clock), results = self._timed, self._allocated()
        module(*arrays, *results)
        return results, np.diff(clock, axis=0) @ [1, 1e-9]

    @cached_property
    def _timed(self) -> tuple[CompiledModule, Array]:
        clock = np.zeros((len(self._calls) + 1, 2), np.int64)
        return self.linked(self.name, clock), clock

    def _allocated(self) -> list[Array]:
        return [allocate() for allocate in self._allocators]


class _Lives:
    """Follows the values that have no home outside the arena, step by step."""

    def __init__(self, groups: Sequence[Group], homes: Mapping[Hashable, Place]) -> None:
        self._homes = homes
        self._last = {storage(x): n for n, group in enumerate(groups) for x in group.inputs}
        self._heirs: dict[Node, Hashable] = {}  # the results that took over an argument's bytes
        self.lifetimes: dict[Hashable, Lifetime] = {}

    def of(
        self, step: int, group: Group, definition: Definition
    ) -> tuple[list[Hashable], int | None]:
        """The key of each argument's memory, and the one that the result overwrites, if any."""
        nodes = [x.node for x in definition.arguments]
        keys = [self._heirs.get(x, x) for x in map(storage, nodes)]
        dying = (
            n
            for n, x in enumerate(nodes)
            if keys[n] in self.lifetimes and self._last[storage(x)] == step
            if x in memory.overwritable(group) and group.outputs[0] not in self._homes
        )
        if (taken := next(dying, None)) is not None:
            result = group.outputs[0]
            self._heirs[result] = key = keys[taken]
            self.lifetimes[key] = self.lifetimes[key]._replace(last=self._last[result])
            return [*keys, key], taken
        tensors = zip(definition.results, definition.program.outputs, strict=True)
        for n, (node, tensor) in enumerate(tensors):
            keys.append((step, n) if node is None else node)
            if keys[-1] not in self._homes:
                size = int(np.prod(tensor.shape)) * tensor.type.bytes  # type: ignore[arg-type]
                self.lifetimes[keys[-1]] = Lifetime(size, step, self._last.get(node, step))  # type: ignore[arg-type]
        return keys, None


def _buffer(name: str, node: Node) -> Buffer:
    return Buffer(name, dtypes.parse(node.dtype), tuple(map(index, node.shape)))


def _aligned(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype, array.nbytes)
    copy[...] = array
    return copy
