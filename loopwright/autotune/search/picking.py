"""`lw.compile`: takes a schedule from the log or from the cost model, and measures nothing."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.sketch import Candidate
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.database.records import Log, LogPath, Record, Task, ranked
from loopwright.autotune.formatting import counted
from loopwright.autotune.measure.worker import spilled_bytes
from loopwright.autotune.search.config import Config
from loopwright.autotune.search.space import RuleSpace
from loopwright.autotune.search.templates import TemplateTask
from loopwright.autotune.search.versions import Point, versions_of
from loopwright.cache import disk_cached
from loopwright.driver import CompiledModule, build
from loopwright.driver.building import DEFAULT_NAME, BuildRequest, build_all
from loopwright.driver.in_place import InPlace, places
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Argument, Program
from loopwright.schedule import Schedule
from loopwright.schedule.intrinsics import catalog
from loopwright.schedule.lowering import dispatch
from loopwright.target import Target
from loopwright.target.target import are_alike

_ROOM = 4  # how much larger than likely a GPU's last version expects each size to be
_MOST_BUILT = 4  # how many picks to build on a GPU, in search of one that does not spill


def compile(
    args: Sequence[Argument] | Mapping[str, Sequence[Argument]],
    target: Target | str | None = None,
    name: str = DEFAULT_NAME,
    log: LogPath = None,
    *,
    threads: int | None = None,
    exact: bool = True,
    strict: bool = False,
    in_place: InPlace | None = None,
) -> CompiledModule:
    """Builds a program with an automatic schedule, and measures nothing.

    The schedule is the best one in the log for this program, target and thread count, or else the
    cost model's pick. The module's `origin` says which: "record" or "model". If the program
    was tuned at several sizes, each call runs the schedule of the nearest. On a CPU, the model too
    picks several for symbolic sizes where one would not serve. The module's `script()` shows them.

    Args:
        args: The kernel's inputs and outputs, in the order that a call gives them. A dict from
            names to such lists makes a module of several functions.
        target: What to compile for. The default is this CPU.
        name: The function's name, also in an exported library.
        log: A tuning log. The default is the one that `autotune.tune` writes by default.
        threads: The number of threads to schedule for and to run on. The default is all.
        exact: False also takes records that use `te.winograd`. The model's pick never does.
        strict: Makes it an error that the log has no record for the program.
        in_place: Maps outputs to the inputs that they overwrite. A call passes one array for both,
            in the position of the input.
    """
    picker = Picker(Target(target), Log(log), threads, exact, strict)
    programs = args if isinstance(args, Mapping) and args else {name: args}
    requests = [picker.requests(own, key) for key, own in programs.items()]  # type: ignore[arg-type]
    pairs = zip(requests, places(in_place, list(programs.values())), strict=True)  # type: ignore[arg-type]
    module = picker.build([[x.updating(shared) for x in variants] for variants, shared in pairs])
    module.arguments = {key: tuple(own) for key, own in programs.items() if not in_place}
    return module


class _Pick(NamedTuple):
    recipe: Recipe
    schedule: Schedule
    points: Sequence[Point]  # if a function has several picks, a call runs the one nearest to it


@dataclass(eq=False)
class Picker:
    """Picks the schedules of one module: one for each function and each variant of the target."""

    target: Target
    log: Log
    threads: int | None
    exact: bool
    strict: bool
    records: Sequence[Record] | None = None  # to use in place of those in the log

    def __post_init__(self) -> None:
        self._machines = [Machine.of(variant, self.threads) for variant in self.target.variants]
        self.origins: dict[str, list[str]] = {}  # "record" or "model", by function and variant
        self._scripts: dict[str, Callable[[], str]] = {}  # for the variant that runs here
        self._here = self.target.variants.index(self.target.best_here)

    def requests(
        self, args: Sequence[Argument], name: str, likely: Sequence[Point] = ()
    ) -> list[BuildRequest]:
        """Returns what to build for each variant of the target. `likely` are typical sizes."""
        program = Program(args)
        spaces = [RuleSpace(program, machine) for machine in self._machines]
        records = self.records_of(program.key)
        recorded = [self._recorded(space, records) for space in spaces]
        self._note_origins(name, records, recorded)
        picks = [
            own or _estimated(x, name, likely) for own, x in zip(recorded, spaces, strict=True)
        ]
        self._scripts[name] = partial(_script, picks[self._here], program)
        return [_request(own, program, name) for own in picks]

    def template_requests(self, task: TemplateTask, name: str) -> list[BuildRequest]:
        records = self.records_of(task.key)
        configs = [task.recorded(records, machine) for machine in self._machines]
        self._note_origins(name, records, configs)
        pairs = zip(configs, self._machines, strict=True)
        return [BuildRequest.of_schedule(*task.run(Config(x), on.target), name) for x, on in pairs]

    def records_of(self, workload: str) -> list[Record]:
        if self.records is None:
            return self.log.read(workload)
        return [x for x in self.records if x.task.workload == workload]

    def _note_origins(self, name: str, records: list[Record], recorded: Sequence[object]) -> None:
        """Notes where the schedules came from. With `strict`, raises if none is from the log."""
        self.origins[name] = ["model" if x is None else "record" for x in recorded]
        if self.strict and "record" not in self.origins[name]:
            machine = self._machines[-1]
            tuned = {x.task.machine for x in records}
            others = sorted(tuned - {(machine.target.key, machine.threads)})
            raise LoopwrightError(
                f"{self.log.path} has no record of this program for {machine.target.key} and "
                f"{counted(machine.threads, 'thread')}."
                + "".join(f"\n  It has some for {x} and {counted(n, 'thread')}." for x, n in others)
                + f"\n  Tune {name}, or do without the strict option."
            )

    def build(self, functions: Sequence[Sequence[BuildRequest]]) -> CompiledModule:
        module = build_all(list(zip(*functions, strict=True)), self.target)
        is_tuned = all(x[self._here] == "record" for x in self.origins.values())
        module.origin, module.scripts = "record" if is_tuned else "model", dict(self._scripts)
        return module.with_threads(self.threads)

    def _recorded(self, space: RuleSpace, records: list[Record]) -> list[_Pick] | None:
        """Returns the best recorded schedule for each set of sizes that was tuned."""
        task, program, found = self._nearest_task(space, records), space.program, []
        for sizes in dict.fromkeys(x.task.sizes for x in records if x.task.machine == task.machine):
            usable = ranked(records, task._replace(sizes=sizes), self.exact)
            fitting = space.replayed(usable if len(sizes) == len(program.sizes) else ())
            if best := next(
                (x for x in fitting if _has_intrinsics(space.machine.target, x[1])), None
            ):
                found.append(_Pick(best[0].recipe, best[1], [sizes]))
        return found or None

    def _nearest_task(self, space: RuleSpace, records: list[Record]) -> Task:
        """Returns the logged task whose records to use, which may be for a similar machine.

        When cross-compiling, any thread count will do. A variant of a multi-CPU target takes any
        CPU that is alike. An exact match comes first, and then the latest record.
        """
        task, target = space.task, space.machine.target
        is_here = target.cpu == Target("llvm").cpu
        any_threads = self.threads is None and not is_here
        any_cpu = len(self.target.variants) > 1 and (target.cpu.is_generic or is_here)

        def is_near(other: Task) -> bool:
            is_alike = any_cpu and are_alike(other.target, task.target)
            is_ours = other.target == task.target or is_alike
            return is_ours and (any_threads or other.threads == task.threads)

        near = [x.task for x in reversed(records) if x.seconds and is_near(x.task)] or [task]
        return max(near, key=lambda x: (x.target == task.target, x.threads == task.threads))


def _has_intrinsics(target: Target, schedule: Schedule) -> bool:
    """A record from a CPU that is alike may use an instruction that this one lacks."""
    used = (x.tensorized[1] for x in schedule.stages if x.tensorized and not target.gpu)
    return all(x in catalog.intrinsics(target) for x in used if catalog.is_built_in(x))


def _estimated(space: RuleSpace, name: str, likely: Sequence[Point]) -> list[_Pick]:
    """Returns the cost model's picks, which are cached on disk."""
    program, machine = space.program, space.machine
    if program.sizes and not machine.target.gpu:
        versions = versions_of(program, machine, likely)
        return [_Pick(x.recipe, x.recipe.schedule(program), x.served) for x in versions]
    if not (program.sizes and likely):
        recipe = _picked(space, name)
        return [_Pick(recipe, recipe.schedule(program), ())]
    # A GPU gets a version for the fewest elements that are likely, the usual number, and many more.
    picks: list[_Pick] = []
    largest = tuple(n * _ROOM if n > 1 else n for n in max(likely, key=prod))
    for point in dict.fromkeys([likely[0], min(likely, key=prod), largest]):
        recipe = _picked(
            RuleSpace(program, machine, dict(zip(program.sizes, point, strict=True))), name
        )
        served = [x for pick in picks if pick.recipe == recipe for x in pick.points]
        picks = [x for x in picks if x.recipe != recipe]
        picks.append(_Pick(recipe, recipe.schedule(program), [*served, point]))
    return picks


def _picked(space: RuleSpace, name: str) -> Recipe:
    key = "pick", space.key, space.machine.identity, list(space.sizes.values())
    return disk_cached(key, lambda: space.recipe(_best_pick(space, name)))


def _request(picks: Sequence[_Pick], program: Program, name: str) -> BuildRequest:
    """Returns the request for one schedule, or for a kernel that chooses among several."""
    requests = [BuildRequest.of_schedule(x.schedule, program.args, name) for x in picks]
    if len(requests) == 1:
        return requests[0]
    points = [[dict(zip(program.sizes, x, strict=True)) for x in pick.points] for pick in picks]
    given = list(dict.fromkeys(op for x in requests for op in x.given))
    pairs = zip(requests, picks, strict=True)
    key = [(x.key, list(map(given.index, x.given)), pick.points) for x, pick in pairs]
    return BuildRequest(key, given, lambda: dispatch.nearest([x.lower() for x in requests], points))


def _script(picks: Sequence[_Pick], program: Program) -> str:
    """Returns the source of `schedule`, or of `schedule_1` and so on, each with its sizes."""
    if len(picks) == 1:
        return picks[0].recipe.script(picks[0].schedule, program)
    functions = []
    for n, (recipe, schedule, points) in enumerate(picks, 1):
        imports, _, rest = recipe.script(schedule, program).partition("def schedule(")
        named = (zip(program.sizes, point, strict=True) for point in points)
        near = " or ".join(", ".join(f"{var.name}={size}" for var, size in x) for x in named)
        functions.append(f"# For the calls nearest to {near}.\ndef schedule_{n}({rest}")
    return imports + "\n\n".join(functions)


def _best_pick(space: RuleSpace, name: str) -> Candidate:
    """Returns the best estimated candidate. On a GPU, fewest spilled registers comes first."""
    picks, target = space.picks(random.Random(0))[:_MOST_BUILT], space.machine.target
    spills: list[int] = []
    while target.gpu and len(spills) < len(picks) and all(spills):
        schedule, args = space.instantiate(space.recipe(picks[len(spills)]))
        spills.append(spilled_bytes(build(schedule, args, target, name=name)))
    return picks[spills.index(min(spills)) if spills else 0]
