"""Compiles the kernel of each group. Groups with the same program share their code."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from loopwright.autotune.search.picking import Picker
from loopwright.autotune.search.versions import Point
from loopwright.driver.artifacts import KernelArtifact
from loopwright.driver.building import BuildRequest, cached_artifact
from loopwright.graph.compile.planning import KernelTask
from loopwright.graph.compile.programs import KernelProgram, define
from loopwright.graph.ir.node import Array
from loopwright.graph.runtime.segments import CompiledKernel
from loopwright.ir import Program
from loopwright.target import Target

_NAME = "kernel"

Likely = Mapping[str, Sequence[Point]]
"""The typical sizes of each program, by its key."""


class _Code(NamedTuple):
    artifacts: Sequence[KernelArtifact]
    sources: Sequence[Sequence[int]] | None  # which of a definition's weights each one is given
    is_tuned: bool


class KernelCompiler:
    """Compiles kernels for one target, and remembers them by program."""

    def __init__(self, target: Target, picker: Picker, likely: Likely) -> None:
        self.target, self._picker, self._likely = target, picker, likely
        self._code: dict[Hashable, _Code] = {}

    def compile(self, task: KernelTask, overwrites: int | None) -> CompiledKernel:
        """Compiles a kernel. Its result may reuse the memory of the argument at `overwrites`."""
        if (key := (task.definition.program.key, overwrites)) not in self._code:
            self._code[key] = self._build(task.definition, overwrites)
        code = self._code[key]
        arrays = self._given(task, code)
        return CompiledKernel(list(zip(code.artifacts, arrays, strict=True)), code.is_tuned)

    def artifacts(
        self, program: Program, overwrites: int | None = None
    ) -> tuple[Sequence[BuildRequest], list[KernelArtifact]]:
        """Builds `program` for each variant of the target, under a symbol that is its hash."""
        requests, made = self._requests(program), []
        for request, variant in zip(requests, self.target.variants, strict=True):
            pairs = () if overwrites is None else ((len(program.tensors) - 1, overwrites),)
            request = request.updating(pairs)
            identity = ascii((program.key, request.key, variant.identity))
            symbol = f"loopwright_kernel_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
            made.append(cached_artifact(request, symbol, variant))
        return requests, made

    def _requests(self, program: Program) -> list[BuildRequest]:
        return self._picker.requests(program.args, _NAME, self._likely.get(program.key, ()))

    def _build(self, definition: KernelProgram, overwrites: int | None) -> _Code:
        requests, artifacts = self.artifacts(definition.program, overwrites)
        own = list(definition.weights)
        is_direct = all(x in own for request in requests for x in request.given)
        sources = (
            [list(map(own.index, request.given)) for request in requests] if is_direct else None
        )
        return _Code(artifacts, sources, "model" not in self._picker.origins[_NAME])

    def _given(self, task: KernelTask, code: _Code) -> list[Sequence[Array]]:
        """Returns the constants to fill each variant with.

        A rewrite such as Winograd derives constants of its own, so it has to run again.
        """
        if code.sources is None:
            program = define(task.group, task.target).program  # with its own weights
            return [request.arrays for request in self._requests(program)]
        own = [x.params["array"] for x in task.definition.weights.values()]
        return [[own[n] for n in positions] for positions in code.sources]
