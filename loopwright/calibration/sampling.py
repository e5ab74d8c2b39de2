"""Times a sample of one program's schedules side by side."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from loopwright import cache
from loopwright.autotune.analysis.sketch import Candidate, Choice
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.measure import parallel
from loopwright.autotune.search.evolution import mutate
from loopwright.autotune.search.space import RuleSpace
from loopwright.driver import CompiledModule
from loopwright.driver.artifacts import KernelArtifact
from loopwright.driver.backends import FIRST_SYMBOL
from loopwright.driver.building import BuildRequest
from loopwright.driver.case import Case
from loopwright.errors import InternalError
from loopwright.ir.program import Program
from loopwright.ir.tensor import Constant
from loopwright.target import Target

_REACH = (1.15, 1.3, 1.3, 1.6, 2.5)  # how far behind the best estimate a sample may be, by chance
_MOST_DRAWS = 40  # for each sample
_BATCH_SECONDS = 4e-4
_ROUNDS = 4, 15  # at least and at most
_SECONDS = 0.03  # of timing for each sample, once the fewest rounds are done
_LARGE_WEIGHTS = 256 << 10  # bytes


class Timed(NamedTuple):
    """Some choices in a space, and the seconds that each took."""

    space: RuleSpace
    choices: Sequence[Choice]
    seconds: Sequence[float]


def timed_sample(space: RuleSpace, count: int, rng: random.Random) -> Timed:
    """Times up to `count` schedules, most of them near the models' picks."""
    sample, race = built_sample(space, count, rng)
    return Timed(space, [x.choice for x in sample], race())


def built_sample(
    space: RuleSpace, count: int, rng: random.Random
) -> tuple[list[Candidate], Callable[[], list[float]]]:
    """Builds and checks a sample. Returns it, and a function that times it."""
    program, machine = space.program, space.machine
    sample, text = list(islice(_sample(space, count, rng), count)), program.to_json(False)
    jobs = [partial(_built, text, space.recipe(x), machine.target) for x in sample]
    weights = [op.array for op in program.operations if isinstance(op, Constant)]
    built, case, modules = dict(parallel.results(jobs)), Case.of(program, None, 0), []
    for n in range(len(jobs)):
        module = CompiledModule([[built[n].filled(weights)]], machine.target)
        modules.append(module.with_threads(machine.threads))
        case.poison()
        modules[-1](*case.arguments)
        if problem := case.mismatch():
            raise InternalError(f"a schedule gave a wrong answer: {problem}")
    is_layer = sum(x.nbytes for x in weights) > _LARGE_WEIGHTS
    return sample, partial(_race, modules, case, is_layer, rng)


def _sample(space: RuleSpace, count: int, rng: random.Random) -> Iterator[Candidate]:
    """Yields distinct candidates: both models' picks, then points that they passed, or mutants."""
    analytic, learned = space.analytic_picks(), space.picks(rng)
    best, passed = analytic[0].estimate, space.near_picks()

    def drawn() -> Iterator[Candidate]:
        for _ in range(_MOST_DRAWS * count):
            choice = rng.choice(rng.choice([passed, [x.choice for x in (*analytic, *learned)]]))
            for _ in range(rng.choice([0, 1, 1, 2, 4])):
                choice = mutate(space, choice, rng)
            if (candidate := space.candidate(choice)).estimate < best * rng.choice(_REACH):
                yield candidate

    seen: set[Hashable] = set()
    for candidate in chain(analytic[:3], learned[: count // 4], drawn()):
        if candidate.identity not in seen:
            seen.add(candidate.identity)
            yield candidate


_program = lru_cache(1)(Program.from_json)


def _built(program: str, recipe: Recipe, target: Target) -> KernelArtifact:
    """Compiles a schedule, and keeps it out of the cache."""
    request = BuildRequest.of_schedule(*recipe.instantiate(_program(program)), "sample")
    with cache.bypassed():
        artifact = KernelArtifact.of(request.lower(), request.given, FIRST_SYMBOL, target)
        return artifact._replace(kernel=artifact.kernel.compiled_for(target))


def _race(
    modules: Sequence[CompiledModule], case: Case, is_layer: bool, rng: random.Random
) -> list[float]:
    """Returns each module's seconds, from rounds in which all of them meet the same noise.

    In a model, the other layers evict a layer's weights. Here the other modules do, so for a layer
    the first call of a round counts as much as the later ones.
    """
    rounds: list[list[float]] = []
    end, fastest = time.perf_counter() + _SECONDS * len(modules), [np.inf] * len(modules)
    while len(rounds) < _ROUNDS[0] or (len(rounds) < _ROUNDS[1] and time.perf_counter() < end):
        rounds.append([0.0] * len(modules))
        for n in rng.sample(range(len(modules)), len(modules)):
            first = _seconds(modules[n], case, 1)
            fastest[n] = min(fastest[n], first)  # the first call may have had to wake the threads
            later = _seconds(modules[n], case, int(_BATCH_SECONDS / fastest[n]) + 1)
            fastest[n] = min(fastest[n], later)
            rounds[-1][n] = (first * later) ** 0.5 if is_layer else later
    times = np.log(rounds)
    noise = np.median(times - np.median(times, 0), 1, keepdims=True)  # of each round
    return list(map(float, np.exp(np.quantile(times - noise, 0.3, 0) + noise.min())))


def _seconds(module: CompiledModule, case: Case, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        module(*case.arguments)
    return (time.perf_counter() - start) / calls
