"""The interface between a target's rules and the search.

The rules give *sketches*: schedules whose stages are settled, and whose details, such as tile
sizes, are still open as *knobs*. A sketch is made of groups of stages that are tuned independently.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from loopwright.autotune.analysis.stage import ProgramAnalysis
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Schedule, Stage, create_schedule

Knobs = dict[str, Sequence[Any]]
"""The values that each knob can take. Neighbours are alike, and the first is a safe default."""

Options = tuple[int, ...]
"""For each knob of a group, the index of its chosen value."""

Choice = tuple[Options, ...]
"""A point of a search space. Its first entry picks the sketch, and the rest are for the groups."""


class Cost(NamedTuple):
    """The estimate of one stage, or of one launch on a GPU."""

    cycles: float
    features: Callable[[], Sequence[float]] = tuple  # for the learned model; few need computing
    instructions: float = 0  # in its code


Costs = Sequence[Cost]

Stages = Sequence[tuple[float, Sequence[float]]]
"""The cycles and the features of each stage. A stage may have no features."""


def described(costs: Costs) -> Stages:
    return [(cost.cycles, cost.features()) for cost in costs]


class Candidate(NamedTuple):
    """A point of a search space, with what the cost models need to rank it without lowering it."""

    choice: Choice
    identity: Hashable  # equal for all choices that give the same schedule
    estimate: float  # seconds, by the models that need no trial
    features: list[float]


class Replay:
    """A new copy of a schedule, made from its trace. It maps the original's tensors to its own."""

    def __init__(self, original: Schedule) -> None:
        self._original = original
        self.schedule = create_schedule(original.outputs).replay(original.trace.steps)
        self.stages = dict(zip(original.stages, self.schedule.stages, strict=True))

    def stage(self, tensor: Tensor) -> Stage:
        return self.stages[self._original[tensor]]

    def tensor(self, tensor: Tensor) -> Tensor:
        return self.stage(tensor).tensors[tensor.value_index]


class StageGroup(Protocol):
    """Stages that are tuned together: a fusion group on a CPU, or one kernel on a GPU."""

    knob_sizes: list[int]  # how many values each knob has

    @property
    def ranking(self) -> Sequence[Options]:
        """The few options with the lowest estimates, the best first."""

    def estimate(self, options: Options) -> tuple[Hashable, Costs]:
        """Returns a plan and its costs. Options that give the same schedule have equal plans."""

    def apply(self, options: Options, replay: Replay) -> None:
        """Schedules the group's stages."""


class Sketch(NamedTuple):
    program: ProgramAnalysis
    groups: Sequence[StageGroup]
    finish: Callable[[ProgramAnalysis, Replay], None]  # schedules the stages that have no knobs

    def schedule(self, choices: Sequence[Options]) -> Schedule:
        replay = Replay(self.program.schedule)
        for group, options in zip(self.groups, choices, strict=True):
            group.apply(options, replay)
        self.finish(self.program, replay)
        return replay.schedule


def cycles_of(group: StageGroup, options: Options) -> float:
    """Returns the estimated cycles of all the stages of a group."""
    return sum(cost.cycles for cost in group.estimate(options)[1])


def chosen(knobs: Mapping[str, Sequence[Any]], options: Options) -> Mapping[str, Any]:
    """Returns the value that `options` picks for each knob. Any further options are ignored."""
    return {name: values[n] for (name, values), n in zip(knobs.items(), options, strict=False)}
