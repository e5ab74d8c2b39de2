"""Implements `explain`, which shows the IR after each pass and how long the pass took."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from loopwright.codegen.llvm import machine
from loopwright.driver.artifacts import pipeline
from loopwright.driver.backends import emit
from loopwright.driver.building import DEFAULT_NAME, lowered_functions
from loopwright.errors import LoopwrightError
from loopwright.ir import html
from loopwright.ir.pipeline import PassResult
from loopwright.ir.program import Argument
from loopwright.ir.stmt import Function
from loopwright.passes import Pass
from loopwright.schedule import Lowered, Schedule
from loopwright.target import Target


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The result of `explain`. `explanation["vectorize"]` is the function after that pass.

    It prints as a table of times.
    """

    steps: tuple[PassResult[Function], ...]
    """Lowering, then each pass. A step has a `name`, its `seconds` and its `result`, a function."""
    llvm: str
    """The optimised LLVM IR. For a GPU, it is the code that launches the kernels."""
    assembly: str
    """The machine code as text, or for a GPU the PTX."""
    llvm_seconds: float
    """The time from the last pass to machine code, with no cache. For a GPU, most is NVRTC's."""
    cuda: str = ""
    """For a GPU, the CUDA C."""

    def __getitem__(self, name: str) -> Function:
        results = {step.name: step.result for step in self.steps}
        if name not in results:
            raise LoopwrightError(f"no pass is named {name!r}. There is: {', '.join(results)}.")
        return results[name]

    def _rows(self) -> list[tuple[str, float, str, str]]:
        rows = [(step.name, step.seconds, str(step.result), "python") for step in self.steps]
        name = "CUDA" if self.cuda else "LLVM"
        return [*rows, (name, self.llvm_seconds, self.cuda or self.llvm, name.lower())]

    def __repr__(self) -> str:
        return "\n".join(
            f"{name:<20} {seconds * 1e3:8.1f} ms {len(text.splitlines()):6} lines"
            for name, seconds, text, _ in self._rows()
        )

    def _repr_html_(self) -> str:
        parts = [
            html.folded(f"{name}, {seconds * 1e3:.1f} ms", html.code(text, language))
            for name, seconds, text, language in self._rows()
        ]
        return "".join([*parts, html.folded("assembly", html.code(self.assembly, "gas"))])


def explain(
    inputs: Schedule | Lowered | Function,
    args: Sequence[Argument] | None = None,
    target: Target | str | None = None,
    name: str = DEFAULT_NAME,
    passes: Sequence[Pass] | None = None,
) -> Explanation:
    """Compiles one function as `build` does, and keeps the IR and the time of every step."""
    chosen, start = Target(target).best_here, time.perf_counter()
    lowered, *others = lowered_functions(inputs, args, name)
    if others:
        raise LoopwrightError("explain takes one function at a time.")
    lowering = PassResult("lower", time.perf_counter() - start, lowered.kernel)
    steps = (lowering, *pipeline(lowered, chosen, passes))
    start = time.perf_counter()
    kernel = emit(lowered, steps[-1].result, chosen)
    llvm, assembly = machine.listing(kernel.source, chosen)
    seconds = time.perf_counter() - start
    if device := kernel.device_code:
        return Explanation(steps, llvm, device.get_source("ptx"), seconds, device.get_source("cu"))
    return Explanation(steps, llvm, assembly, seconds)
