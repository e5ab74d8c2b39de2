"""Templates: search spaces that users write themselves, as functions from knobs to a schedule."""

from __future__ import annotations

import functools
import hashlib
import inspect
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.sketch import Candidate, Choice, chosen
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.database.records import Log, LogPath, Record, by_task, ranked
from loopwright.autotune.formatting import error_text
from loopwright.autotune.search.config import Config
from loopwright.autotune.search.evolution import random_choice
from loopwright.autotune.search.space import Space
from loopwright.errors import LoopwrightError
from loopwright.ir.program import Argument, Program
from loopwright.schedule import Schedule
from loopwright.target import Target

_ATTEMPTS = 50  # to find a configuration in which the template does not raise
_RANDOM_STARTS = 7
_LONGEST_SWITCH = 8  # a knob with up to this many options may decide which other knobs exist

ScheduleAndArgs = tuple[Schedule, Sequence[Argument]]

_config: ContextVar[Config | None] = ContextVar("config", default=None)
_history: ContextVar[Sequence[Record]] = ContextVar("history", default=())


def template(name: str) -> Callable[[Callable[..., ScheduleAndArgs]], Template]:
    """Decorates a function that returns `(schedule, tensors)`, and has knobs from `get_config`.

    Its records are keyed by `name` and by the `repr` of its arguments.
    """
    if not isinstance(name, str):
        raise LoopwrightError('a template needs a name, as in @autotune.template("matmul").')
    return functools.partial(Template, name)


def get_config() -> Config:
    """Returns the knobs of the running template. Outside one, every knob has its default."""
    return _config.get() or Config()


@contextmanager
def apply_history_best(log: LogPath) -> Iterator[None]:
    """Makes templates called in this block take their knobs from their best record in `log`."""
    token = _history.set([*_history.get(), *Log(log).read()])
    try:
        yield
    finally:
        _history.reset(token)


class Template:
    """A function from knobs to a schedule, as `autotune.template` makes it.

    A call runs the function and returns its `(schedule, tensors)`. Each knob then has its first
    option, or inside `apply_history_best` that of the best record.
    """

    def __init__(self, name: str, function: Callable[..., ScheduleAndArgs]) -> None:
        functools.update_wrapper(self, function)
        self.name, self.function = name, function

    def task(self, *args: Any, **kwargs: Any) -> TemplateTask:
        """Returns the task that `autotune.tune` takes to search the knobs for these arguments."""
        return TemplateTask(self, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> ScheduleAndArgs:
        task = self.task(*args, **kwargs)
        values = task.recorded(_history.get(), Machine.of(None)) if _history.get() else None
        return task.run(Config(values))


@dataclass(frozen=True, eq=False)
class TemplateTask:
    """A template with its arguments."""

    template: Template
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def key(self) -> str:
        """The task's key in the log. It is the same however the arguments are passed."""
        try:
            bound = inspect.signature(self.template.function).bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise LoopwrightError(f"the template {self.template.name}: {error}.") from None
        bound.apply_defaults()
        with np.printoptions(legacy="1.25"):  # in which np.int64(8) shows as 8
            text = re.sub(r" at 0x[0-9a-f]+", "", repr((self.template.name, bound.arguments)))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def recorded(self, records: Sequence[Record], machine: Machine) -> Mapping[str, str] | None:
        """Returns the best recorded knobs, for the machine's thread count or else for another."""
        wanted = self.key, machine.target.key
        own = by_task([x for x in records if (x.task.workload, x.task.target) == wanted])
        for key in sorted(own, key=lambda x: x.threads == machine.threads)[::-1]:
            if best := ranked(own[key], key):
                return best[0].recipe.config
        return None

    def run(self, config: Config, target: Target | None = None) -> ScheduleAndArgs:
        """Calls the function, with `config` as its knobs and `target` as `Target.current()`."""
        token = _config.set(config)
        try:
            with target or nullcontext():
                made = self.template.function(*self.args, **self.kwargs)
        finally:
            _config.reset(token)
        is_pair = isinstance(made, list | tuple) and len(made) == 2
        if not (is_pair and isinstance(made[0], Schedule)):
            raise LoopwrightError(
                f"the template {self.template.name} must return (schedule, tensors), got {made!r}."
            )
        return made


class TemplateSpace(Space):
    """The `Space` of a template. Its first successful run gives the program to check against."""

    features_version = 0

    def __init__(self, task: TemplateTask, machine: Machine) -> None:
        self._task, self.machine, self.key, self.sizes = task, machine, task.key, {}
        config, rng = Config(), random.Random(0)
        self._options = config.options
        for _ in range(_ATTEMPTS):
            try:
                self.program = Program(task.run(config, machine.target)[1])
            except Exception as error:
                failure, self._options = error, self._options | config.options
                config = Config({name: str(rng.choice(x)) for name, x in self._options.items()})
            else:
                self._options |= config.options
                self._explore(config.values)
                return
        raise LoopwrightError(
            f"the template {task.template.name} always raises: {failure!r}"
        ) from failure

    def _explore(self, start: Mapping[str, str]) -> None:
        """Finds the knobs that are defined only when another has a certain value."""
        pending = [(name, start) for name in self._options]
        for name, values in pending:
            is_switch = len(self._options[name]) <= _LONGEST_SWITCH
            for option in self._options[name] if is_switch else ():
                config = Config({**values, name: str(option)})
                with suppress(Exception):  # that is reported when the search comes to it
                    self._run(config)
                new = {x: own for x, own in config.options.items() if x not in self._options}
                self._options |= new
                pending += ((x, config.values) for x in new)

    def picks(self, rng: random.Random) -> list[Candidate]:
        default: Choice = ((), (0,) * len(self._options))
        starts = [default, *(random_choice(self, default, rng) for _ in range(_RANDOM_STARTS))]
        return list(map(self.candidate, starts))

    def knobs(self, choice: Choice) -> Sequence[Sequence[int]]:
        return [[], [len(options) for options in self._options.values()]]

    def candidate(self, choice: Choice) -> Candidate:
        values = chosen(self._options, choice[1]).values()
        features = [0.0, *choice[1]]
        for value, width in zip(values, self._widths, strict=True):
            features += [*value.numbers, *[0] * (width - len(value.numbers))]
        return Candidate(choice, choice, 1.0, features)

    @functools.cached_property
    def _widths(self) -> list[int]:
        """The number of features of each knob. Options that have fewer are padded with zeros."""
        return [max(len(x.numbers) for x in options) for options in self._options.values()]

    def recipe(self, candidate: Candidate) -> Recipe:
        values = chosen(self._options, candidate.choice[1]).items()
        return self.portable(Recipe([], config={name: str(value) for name, value in values}))

    def portable(self, recipe: Recipe) -> Recipe:
        config = Config(recipe.config)
        try:
            schedule, args = self._run(config)
            outputs = [op.output(0) for op in schedule.outputs]
            everything = list(dict.fromkeys([*args, *outputs]))
            positions = [next(n for n, x in enumerate(everything) if x is y) for y in outputs]
            program = (Program(everything).to_json(), len(args), positions)
        except LoopwrightError as error:
            return Recipe([], 0, config.values, error=str(error))
        own = [x.to_json() for x in schedule.trace.intrinsics.values()]
        return Recipe(schedule.trace.steps, 0, config.values, Program(args).key, program, None, own)

    def instantiate(self, recipe: Recipe) -> ScheduleAndArgs:
        schedule, args = self._run(Config(recipe.config))
        if Program(args).key != recipe.fingerprint:
            raise LoopwrightError("the template has changed since, and gives another program.")
        return schedule, args

    def _run(self, config: Config) -> ScheduleAndArgs:
        try:
            return self._task.run(config, self.machine.target)
        except Exception as error:
            raise LoopwrightError(f"the template raised: {error_text(error)}") from error
