"""Compiles one function to a `KernelArtifact`: its code, without the values of its constants.

Leaving the values out lets the disk cache serve every program that differs only in its weights.
"""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loopwright.driver.backends import FIRST_SYMBOL, backend_of, emit
from loopwright.driver.compiled import CompiledModule
from loopwright.driver.kernels import Kernel
from loopwright.dtypes import DType
from loopwright.errors import LoopwrightError
from loopwright.ir.pipeline import PassResult, run_passes
from loopwright.ir.stmt import Function
from loopwright.ir.tensor import Constant
from loopwright.ir.verify import verify
from loopwright.passes import Pass
from loopwright.passes.gpu.legality import unbound
from loopwright.passes.verify_lowered import require_no_routines, require_unbound
from loopwright.runtime.ndarray import aligned_zeros
from loopwright.schedule import Lowered
from loopwright.target import Target


class Constants(NamedTuple):
    """How to get a kernel's constants, such as packed weights, from the arrays the user gave."""

    layouts: Sequence[tuple[tuple[int, ...], DType]]
    origins: Sequence[int | None]  # the position of a given array, or None for one that is computed
    prepare: Kernel | None  # it takes the computed ones, which it fills, and then its `operands`
    operands: Sequence[int] = ()  # positions of given arrays

    @staticmethod
    def of(lowered: Lowered, given: Sequence[Constant]) -> Constants:
        layouts = [(tuple(map(int, x.shape)), x.type) for x in lowered.constants]  # type: ignore[arg-type]
        sources = (x.op for x in lowered.constants)
        origins = [given.index(op) if isinstance(op, Constant) else None for op in sources]
        if (prepare := lowered.prepare) is None:
            return Constants(layouts, origins, None)
        operands, function = [given.index(x.op) for x in prepare.constants], prepare.kernel
        function = replace(function, params=(*function.params, *function.constants), constants=())
        prepare, here = replace(prepare, kernel=unbound(function), constants=()), Target("llvm")
        kernel = KernelArtifact.of(prepare, (), FIRST_SYMBOL, here).kernel
        return Constants(layouts, origins, kernel.compiled_for(here, runs_once=True), operands)

    def values(self, given: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Returns the constants' arrays. Derived ones are computed on this CPU, for any target."""
        arrays, computed = [aligned_zeros(*layout) for layout in self.layouts], []
        for array, origin in zip(arrays, self.origins, strict=True):
            if origin is None:
                computed.append(array)
            else:
                array[...] = given[origin]
        if self.prepare:
            operands = (np.require(given[n], requirements=["C", "A"]) for n in self.operands)
            _loaded(pickle.dumps(self.prepare))(*computed, *operands)
        return arrays


@lru_cache(32)
def _loaded(kernel: bytes) -> CompiledModule:
    """Links a pickled kernel. The layers of a model pack their weights with a few of them."""
    return CompiledModule([[pickle.loads(kernel)]], Target("llvm"))


class KernelArtifact(NamedTuple):
    """A compiled function that still lacks the values of its constants. `filled` adds them."""

    kernel: Kernel
    constants: Constants

    @staticmethod
    def of(
        lowered: Lowered,
        given: Sequence[Constant],
        symbol: str,
        target: Target,
        passes: Sequence[Pass] | None = None,
    ) -> KernelArtifact:
        function = lowered.kernel
        for step in pipeline(lowered, target, passes):
            function = step.result
        return KernelArtifact(emit(lowered, function, target, symbol), Constants.of(lowered, given))

    def filled(self, given: Sequence[NDArray[Any]]) -> Kernel:
        values = zip(self.kernel.entry.constants, self.constants.values(given), strict=True)
        return self.kernel._replace(data=self.kernel.data | dict(values))


def given_constants(lowered: Lowered | None) -> list[Constant]:
    """Returns the user's constants that the kernel reads, directly or through computed ones."""
    if lowered is None:
        return []
    own = [x.op for x in lowered.constants if isinstance(x.op, Constant)]
    return [*own, *given_constants(lowered.prepare)]


def pipeline(
    lowered: Lowered, target: Target, passes: Sequence[Pass] | None
) -> Iterator[PassResult[Function]]:
    """Runs and verifies the passes, and yields the result of each."""
    function = lowered.kernel
    if lowered.unwritten:
        raise LoopwrightError(
            f"{function.name} would leave its argument {lowered.unwritten[0]} unwritten, since the "
            "schedule inlines it or attaches it to a loop.\n"
            "  Take it out of the argument list, or call compute_root on its stage."
        )
    if not function.outputs:
        raise LoopwrightError(
            f"{function.name} would write nothing: add its output to the argument list."
        )
    if passes is not None and not (isinstance(passes, list | tuple) and all(map(_is_pass, passes))):
        raise LoopwrightError(f"passes must be a list of f(function, target), got {passes!r}.")
    backend = backend_of(target)
    (require_no_routines if target.gpu else require_unbound)(function, target)
    # The standard pipeline is checked once, at its end. Any other is checked after each pass.
    check = verify if passes else lambda _: None
    for step in run_passes(function, backend.passes if passes is None else passes, target, check):
        function = step.result
        yield step
    if not passes:
        verify(function)
    if function.params != lowered.kernel.params or function.constants != lowered.kernel.constants:
        raise LoopwrightError("a pass may not change the parameters of a function.")
    backend.verify_lowered(function, target)


def _is_pass(step: Pass) -> bool:
    try:
        inspect.signature(step).bind("function", "target")
    except (TypeError, ValueError):
        return False
    return True
