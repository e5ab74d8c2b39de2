"""The stored timings: a compressed file for each CPU, with a line of JSON for each program.

A line names a generated program, and gives the knob values and the microseconds of each schedule.
It has no features, so it stays of use when they change. A schedule whose knobs are gone is skipped.
"""

import itertools
import json
import lzma
import random
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from loopwright.autotune.analysis.costs import shipped_costs
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.space import RuleSpace
from loopwright.calibration.programs import generated
from loopwright.calibration.sampling import Timed, timed_sample
from loopwright.target import Target

FOLDER = Path(__file__).with_name("measurements")

_SAMPLES = 16  # of each program
_ON_ONE_THREAD = 0.1  # the share of the programs


def measure(target, minutes, families):
    """Times programs that the target's file lacks, a seed of each family in turn."""
    target, end = Target(target), time.monotonic() + 60 * minutes
    path = FOLDER / f"{target.cpu.name}-{8 * target.vector_bytes}.jsonl.xz"
    done = {(x["family"], x["seed"]) for x in lines_of(path)} if path.exists() else set()
    for seed, family in ((n, x) for n in itertools.count() for x in families):
        if time.monotonic() > end:
            break
        if (family, seed) in done:
            continue
        rng = random.Random(f"{seed} {family}")
        threads = 1 if rng.random() < _ON_ONE_THREAD else Machine.of(target).threads
        space = RuleSpace(generated(family, seed), Machine(target, threads, shipped_costs(target)))
        _, choices, seconds = timed_sample(space, _SAMPLES, rng)
        cpu, features = (
            target.cpu,
            "-avx" * (target.vector_bytes == 16 and "x86" in target.cpu.arch),
        )
        line = {
            "target": f"llvm -mtriple={cpu.triple} -mcpu={cpu.name}"
            + f" -mattr={features}" * bool(features),
            "caches": cpu.caches,
            "threads": threads,
            "family": family,
            "seed": seed,
            "key": space.key[:8],
            "schedules": [_values(space, x) for x in choices],
            "microseconds": [float(f"{x * 1e6:.4g}") for x in seconds],
        }
        with lzma.open(path, "at") as file:
            print(json.dumps(line, separators=(",", ":")), file=file)
        print(
            f"{family} {seed}: the analytic pick takes {seconds[0] / min(seconds):.2f}", flush=True
        )
    path.write_bytes(lzma.compress(lzma.decompress(path.read_bytes())))  # one stream is far smaller


def lines_of(path):
    with lzma.open(path, "rt") as file:
        return [json.loads(line) for line in file]


def target_of(line):
    return _target(line["target"], tuple(line["caches"]))


def timed(line, costs=None):
    """Returns a line's schedules as choices in today's space. The default costs are the shipped."""
    program, target = generated(line["family"], line["seed"]), target_of(line)
    if not program.key.startswith(line["key"]):
        raise ValueError(f"{line['family']} {line['seed']} is another program now. Drop its lines.")
    machine = Machine(target, line["threads"], costs or shipped_costs(target))
    space, found = RuleSpace(program, machine, learned=False), {}
    for values, microseconds in zip(line["schedules"], line["microseconds"], strict=True):
        if choice := _choice(space, values):
            found[choice] = microseconds / 1e6
    return Timed(space, list(found), list(found.values()))


@cache
def _target(text, caches):
    target = Target(text)
    object.__setattr__(target, "cpu", replace(target.cpu, caches=caches))
    return target


def _values(space, choice):
    groups = zip(space.sketch(choice).groups, choice[1:], strict=True)
    pairs = (zip(group.knob_values, options, strict=True) for group, options in groups)
    return [choice[0][0], *([values[n] for values, n in own] for own in pairs)]


def _choice(space, stored):
    sketch, *groups = stored
    try:
        pairs = zip(space.sketch(((sketch,),)).groups, groups, strict=True)
        knobs = (zip(_as_json(group), own, strict=True) for group, own in pairs)
        return ((sketch,), *(tuple(values.index(x) for values, x in own) for own in knobs))
    except (ValueError, IndexError):
        return None


def _as_json(group):
    return json.loads(json.dumps(group.knob_values))
