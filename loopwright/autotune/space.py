"""The schedules that the rules offer for a program, as a set of knobs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from loopwright.autotune.machine import CYCLES_PER_SECOND, Machine
from loopwright.autotune.rules import contraction_cost, contraction_schedule, plain
from loopwright.autotune.rules.access import data_operations, volume
from loopwright.autotune.rules.contraction import Contraction, Plan
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Program
from loopwright.ir.tensor import Compute, outside_cells
from loopwright.schedule import Schedule, create_schedule

FEATURES_VERSION = 1  # records that were made with other features or knobs teach the model nothing

Choice = tuple[tuple[int, ...], ...]
"""For each tuned stage, the position of the option that is taken for each of its knobs."""


class Candidate(NamedTuple):
    choice: Choice
    plans: tuple[Plan, ...]  # the same for all choices that give the same schedule
    estimate: float  # seconds
    features: list[float]


class Space:
    def __init__(self, program: Program, machine: Machine) -> None:
        if not program.outputs:
            raise LoopwrightError("the argument list has no output: add the computed tensor to it.")
        self.program, self.machine = program, machine
        self._computes = [op for op in program.operations if isinstance(op, Compute)]
        free = (op for op in outside_cells(program.operations) if isinstance(op, Compute))
        matches = (Contraction.match(op, machine) for op in free)
        self._tuned = [match for match in matches if match is not None]
        self.knobs: list[Mapping[str, tuple[Any, ...]]] = [rule.knobs() for rule in self._tuned]

    def fresh_schedule(self) -> Schedule:
        return create_schedule([tensor.op for tensor in self.program.outputs])

    @cached_property
    def flops(self) -> int:
        """Operations on data in one call, where a multiply-add counts as two."""
        return sum(map(_flops, self._computes))

    def cycles(self, stage: int, options: tuple[int, ...]) -> float:
        """The estimate for one tuned stage."""
        return contraction_cost.estimate(self._tuned[stage], self._plan(stage, options)).total

    def candidate(self, choice: Choice) -> Candidate:
        plans = tuple(self._plan(stage, options) for stage, options in enumerate(choice))
        cycles, rows = self._plain_cycles, []
        for rule, plan in zip(self._tuned, plans, strict=True):
            cost = contraction_cost.estimate(rule, plan)
            cycles += cost.total
            rows.append((cost.total, contraction_cost.features(rule, plan, cost)))
        # Each stage counts by its share of the time, so the features have one length.
        weights = [total / cycles if len(rows) > 1 else 1 for total, _ in rows]
        columns = zip(*(row for _, row in rows), strict=True)
        features = [sum(w * x for w, x in zip(weights, column, strict=True)) for column in columns]
        return Candidate(choice, plans, cycles / CYCLES_PER_SECOND, features)

    def schedule(self, candidate: Candidate) -> Schedule:
        s = self.fresh_schedule()
        done = set()
        for rule, plan in zip(self._tuned, candidate.plans, strict=True):
            done.update(contraction_schedule.apply(rule, plan, s))
        claimed = {s[rule.op] for rule in self._tuned}
        plain.inline_single_uses(s, done | s.updates | set(s.output_stages), claimed)
        for stage in s.stages:
            is_open = stage not in done and stage not in claimed and not stage.is_inlined
            if is_open and isinstance(stage.op, Compute):
                plain.apply(stage, self.machine)
        return s

    def holds(self, choice: Choice) -> bool:
        """Whether a choice from a record fits these knobs."""
        return len(choice) == len(self.knobs) and all(
            len(options) == len(knobs)
            and all(0 <= n < len(values) for n, values in zip(options, knobs.values(), strict=True))
            for options, knobs in zip(choice, self.knobs, strict=True)
        )

    def _plan(self, stage: int, options: tuple[int, ...]) -> Plan:
        knobs = zip(self.knobs[stage].items(), options, strict=True)
        return self._tuned[stage].plan({name: values[n] for (name, values), n in knobs})

    @cached_property
    def _plain_cycles(self) -> float:
        tuned = {rule.op for rule in self._tuned}
        rest = sum(plain.cycles(op, self.machine) for op in self._computes if op not in tuned)
        return 1 + rest / self.machine.threads


def _flops(op: Compute) -> int:
    if op.reduction is None:
        return volume(op.axis) * len(data_operations(*op.body))
    terms = len(data_operations(*op.reduction.values)) + len(op.reduction.values)
    return volume(op.axis + op.reduce_axis) * terms
