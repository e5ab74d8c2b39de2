"""Compiles the kernel of each group. Groups with the same program share their code."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Generator, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from loopwright.autotune.cost import shipped
from loopwright.autotune.measure import parallel
from loopwright.autotune.search.picking import Picker
from loopwright.autotune.search.versions import Point
from loopwright.driver.artifacts import KernelArtifact
from loopwright.driver.building import BuildRequest, cached_artifact
from loopwright.graph.compile.planning import KernelTask
from loopwright.graph.compile.programs import KernelProgram, define
from loopwright.graph.ir.node import Array
from loopwright.graph.runtime.segments import CompiledKernel
from loopwright.ir import Program
from loopwright.ir.tensor import Constant
from loopwright.target import Target

_NAME = "kernel"

Likely = Mapping[str, Sequence[Point]]
"""The typical sizes of each program, by its key."""

Use = tuple[KernelTask, int | None]
"""A kernel, and the position of the argument whose memory its result reuses, if any."""


class _Code(NamedTuple):
    artifacts: Sequence[KernelArtifact]
    sources: Sequence[Sequence[int]] | None  # which of a definition's weights each one is given
    is_tuned: bool


@dataclass(frozen=True)
class _Job:
    """Builds a program for each variant of the target. It is pickled without its weights."""

    program: Program
    weights: Sequence[int | None]  # for each of its constants, the position among the weights
    overwrites: int | None
    likely: Sequence[Point]
    picker: Picker

    def __call__(self) -> _Code:
        program, target, artifacts = self.program, self.picker.target, []
        requests = self.picker.requests(program.args, _NAME, self.likely)
        pairs = () if self.overwrites is None else ((len(program.tensors) - 1, self.overwrites),)
        for request, variant in zip(requests, target.variants, strict=True):
            artifact = _built(program, request.updating(pairs), variant)
            if variant is target.best_here and variant.host.runs_here:
                artifact = artifact._replace(kernel=artifact.kernel.compiled_for(variant))
            artifacts.append(artifact)
        constants = zip(_constants(program), self.weights, strict=True)
        own = {op: n for op, n in constants if n is not None}
        is_direct = all(x in own for request in requests for x in request.given)
        sources = [[own[op] for op in x.given] for x in requests] if is_direct else None
        return _Code(artifacts, sources, "model" not in self.picker.origins[_NAME])

    def __reduce__(self) -> tuple[Any, ...]:
        picker = replace(self.picker, records=self.picker.records_of(self.program.key))
        rest = self.weights, self.overwrites, self.likely, picker
        return _unpickled, (self.program.to_json(False), *rest)


def _unpickled(program: str, *rest: Any) -> _Job:
    return _Job(Program.from_json(program), *rest)


def _built(program: Program, request: BuildRequest, target: Target) -> KernelArtifact:
    """Builds a kernel under a symbol that is its hash."""
    identity = ascii((program.key, request.key, target.identity))
    symbol = f"loopwright_kernel_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    return cached_artifact(request, symbol, target)


def _constants(program: Program) -> list[Constant]:
    return [op for op in program.operations if isinstance(op, Constant)]


def warm_up() -> None:
    """Starts the compile workers now, so that they are ready once a large graph is planned."""
    parallel.warm_up(_preload)


def _preload() -> None:
    shipped.trees()


class KernelCompiler:
    """Compiles kernels for one target, and remembers them by program."""

    def __init__(self, target: Target, picker: Picker, likely: Likely) -> None:
        self.target, self._picker, self._likely = target, picker, likely
        self._code: dict[Hashable, _Code] = {}

    def compile(self, uses: Sequence[Use]) -> Generator[KernelTask]:
        """Compiles the kernels that are new, on all cores. Yields each task once it has code."""
        tasks: dict[tuple[str, int | None], list[KernelTask]] = defaultdict(list)
        for task, overwrites in uses:
            tasks[task.definition.program.key, overwrites].append(task)
        new = [key for key in tasks if key not in self._code]
        yield from (task for key in tasks if key in self._code for task in tasks[key])
        new.sort(key=lambda key: -_effort(tasks[key][0]))  # so that all cores finish together
        jobs = [self._job(tasks[key][0].definition, key[1]) for key in new]
        with closing(parallel.results(jobs)) as results:
            for n, code in results:
                self._code[new[n]] = code
                yield from tasks[new[n]]

    def compiled(self, task: KernelTask, overwrites: int | None) -> CompiledKernel:
        """Returns a kernel that `compile` has yielded, with the task's own weights."""
        code = self._code[task.definition.program.key, overwrites]
        arrays = self._given(task, code)
        return CompiledKernel(list(zip(code.artifacts, arrays, strict=True)), code.is_tuned)

    def _job(self, definition: KernelProgram, overwrites: int | None) -> _Job:
        program, positions = definition.program, {op: n for n, op in enumerate(definition.weights)}
        weights = list(map(positions.get, _constants(program)))
        return _Job(program, weights, overwrites, self._likely.get(program.key, ()), self._picker)

    def _given(self, task: KernelTask, code: _Code) -> list[Sequence[Array]]:
        """Returns the constants to fill each variant with.

        A rewrite such as Winograd derives constants of its own, so it has to run again.
        """
        if code.sources is None:
            program = define(task.group, task.target).program  # with its own weights
            likely = self._likely.get(program.key, ())
            return [x.arrays for x in self._picker.requests(program.args, _NAME, likely)]
        own = [x.params["array"] for x in task.definition.weights.values()]
        return [[own[n] for n in positions] for positions in code.sources]


def _effort(task: KernelTask) -> int:
    """Guesses how long a kernel takes to compile, beside the others."""
    operations = task.definition.program.operations
    return sum(len(getattr(op, "reduce_axis", ())) for op in operations)
