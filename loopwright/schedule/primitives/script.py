"""Prints a schedule as the Python function that would make it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from loopwright.ir.expr import Axis
from loopwright.ir.printer import Names
from loopwright.ir.tensor import Tensor, operations
from loopwright.schedule.intrinsics import catalog, wmma
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.primitives.stage import Stage, StageGraph
from loopwright.schedule.primitives.threads import ThreadAxis
from loopwright.schedule.primitives.trace import Trace, call_text


def script(
    fresh: StageGraph, trace: Trace, params: Sequence[Tensor], opening: Sequence[str]
) -> str:
    """Replays `trace` on the empty schedule `fresh`, and returns the calls as a Python function."""
    intrinsics = list(trace.intrinsics.values())
    writer = _Writer(fresh, [*params, *intrinsics], opening)
    for call in fresh.trace.calls(trace.steps, intrinsics):
        writer.write(call)
    return "\n    ".join([*writer.lines, "return s"]) + "\n"


class _Writer:
    """Writes the lines of a script. It names each tensor and axis just before its first use."""

    def __init__(
        self, schedule: StageGraph, params: Sequence[Tensor | Intrinsic], opening: Sequence[str]
    ) -> None:
        self._schedule = schedule
        self._names = Names(reserved=("s", "te", "schedule"))
        self._defined: set[object] = set()
        self._reader = {
            tensor: (op, position)
            for op in operations(schedule.outputs)
            for position, tensor in enumerate(op.input_tensors)
        }
        self.lines = [f"def schedule({', '.join(map(self._define, params))}):"]
        self.lines += (line.format(*map(self._define, params)) for line in opening)
        ops = [f"{self._show(op.output(0))}.op" for op in schedule.outputs]
        listed = ops[0] if len(ops) == 1 else f"[{', '.join(ops)}]"
        self.lines.append(f"s = te.create_schedule({listed})")

    def write(self, call: partial[Any]) -> None:
        receiver = call.func.__self__  # type: ignore[attr-defined]
        owner = "s" if receiver is self._schedule else self._show(receiver)
        text = f"{owner}.{call_text(call.func.__name__, call.args, call.keywords, self._show)}"
        result = call()
        if result is not None:
            results = result if isinstance(result, list | tuple) else [result]
            text = f"{', '.join(map(self._define, results))} = {text}"
        self.lines.append(text)

    def _define(self, thing: Axis | Tensor | Intrinsic) -> str:
        self._defined.add(thing)
        return self._names(thing, thing.name.replace(".", "_"))

    def _show(self, value: Any) -> str:
        if isinstance(value, Stage):
            return f"s[{self._show(value.tensors[0])}]"
        if isinstance(value, ThreadAxis):
            return f'te.thread_axis("{value.thread_tag}")'
        if isinstance(value, Intrinsic) and not catalog.is_built_in(value):
            return self._define(value)
        if isinstance(value, Intrinsic) and value.implementation:
            return f'te.intrinsic("{value.name}")'
        if isinstance(value, Intrinsic):
            return f"te.{wmma.MatrixProduct.named(value.name)}"
        if not isinstance(value, Axis | Tensor):
            return f'"{value}"' if isinstance(value, str) and value.isidentifier() else repr(value)
        if value not in self._defined:
            if isinstance(value, Axis):
                self._look_up_axis(value)
            else:
                self._look_up_tensor(value)
        return self._define(value)

    def _look_up_axis(self, axis: Axis) -> None:
        stage, group = next(
            (stage, group)
            for stage in self._schedule.stages
            for group in ("axis", "reduce_axis")
            if axis in set(getattr(stage.op, group, ()))
        )
        owner, axes = self._show(stage), getattr(stage.op, group)
        targets = ", ".join(map(self._define, axes))
        self.lines.append(f"{f'({targets},)' if len(axes) == 1 else targets} = {owner}.op.{group}")

    def _look_up_tensor(self, tensor: Tensor) -> None:
        """Writes the lines that reach `tensor` from the nearest tensor that has a name."""
        outputs = tensor.op.outputs
        if not any(t in self._defined or t in self._reader for t in outputs):
            # A primitive added it without returning it, so only its reader's stage leads to it.
            reader = self._schedule.readers(self._schedule[tensor])[0]
            n, read = next(x for x in enumerate(reader.op.input_tensors) if x[1] in outputs)
            owner = self._show(reader)
            self.lines.append(f"{self._define(read)} = {owner}.op.input_tensors[{n}]")
        path = [tensor]
        while not (named := [t for t in path[-1].op.outputs if t in self._defined]):
            read = next(t for t in path[-1].op.outputs if t in self._reader)
            path += [read, self._reader[read][0].output(0)]
        previous = named[0]
        for step in reversed(path):
            if step not in self._defined:
                owner = f"{self._define(previous)}.op"
                if step.op is previous.op:
                    self.lines.append(f"{self._define(step)} = {owner}.output({step.value_index})")
                else:
                    position = self._reader[step][1]
                    self.lines.append(f"{self._define(step)} = {owner}.input_tensors[{position}]")
            previous = step
