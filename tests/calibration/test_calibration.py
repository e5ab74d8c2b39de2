import json
import random
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import loopwright as lw
from loopwright.autotune.analysis import costs
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.evolution import mutate
from loopwright.autotune.search.space import RuleSpace
from loopwright.calibration.fitting import fitted
from loopwright.calibration.programs import FAMILIES, generated
from loopwright.calibration.sampling import Timed
from loopwright.driver.case import Case
from loopwright.errors import LoopwrightError
from loopwright.target import Target
from tests.support import command, matmul


def x86(name):
    return Target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={name}")


def calibrated(**changes):
    here = Target("llvm")
    (path := costs.own_file(here)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        costs.Calibration.of(here, costs.shipped_costs(here)._replace(**changes)).to_json()
    )
    return path


@pytest.mark.parametrize("family", FAMILIES)
def test_the_pick_for_a_generated_program_is_right(family):
    program = generated(family, 1000, 0.01)
    assert program.key == generated(family, 1000, 0.01).key != generated(family, 1001, 0.01).key
    space = RuleSpace(program, Machine.of("llvm"))
    case = Case.of(program, None, 0)
    case.poison()
    lw.build(space.schedule(space.picks(random.Random(0))[0]), program.args)(*case.arguments)
    assert case.mismatch() is None


def test_fitting_moves_most_the_cost_that_was_wrong():
    machine = Machine.of(x86("znver3"), 2)
    slow = machine.costs._replace(launch=2.5 * machine.costs.launch)
    programs, rng = [], random.Random(0)
    for seed in range(5):
        program = generated("elementwise", seed, 0.01)
        space, real = (
            RuleSpace(program, replace(machine, costs=x), learned=False)
            for x in (machine.costs, slow)
        )
        pick = space.picks(rng)[0].choice
        choices = [pick, *(mutate(space, mutate(space, pick, rng), rng) for _ in range(14))]
        programs.append(
            partial(Timed, space, choices, [real.candidate(x).estimate for x in choices])
        )
    found = fitted(programs, machine.costs)
    moves = dict(zip(found._fields, np.log(np.divide(found, machine.costs)), strict=True))
    assert max(moves, key=lambda name: abs(moves[name])) == "launch" and moves["launch"] > 0.2
    assert found.scan_row == machine.costs.scan_row  # nothing here depends on it


@pytest.mark.parametrize(
    ("name", "relative"),
    [
        ("znver2", "znver3"),
        ("znver4", "znver5"),
        ("haswell", "znver3"),
        ("icelake-server", "emeraldrapids"),
    ],
)
def test_another_cpu_borrows_from_its_nearest_relative(name, relative):
    assert costs.nearest_relative(x86(name)).cpu == relative


def test_the_command_writes_the_costs_that_compiling_then_uses():
    before = Machine.of("llvm").costs
    run = partial(command, sys.executable, "-m", "loopwright")
    assert "loopwright calibrate" in run("info")
    path = str(costs.own_file(Target("llvm")))
    assert path in run("calibrate", "--seconds", "0.1") and path in run("info")
    ratios = np.divide(Machine.of("llvm").costs, before)
    assert (ratios != 1).any() and (abs(np.log(ratios)) < np.log(4.1)).all()


def test_a_calibration_outdates_the_cached_picks_and_serves_only_this_cpu():
    args, arm = matmul(128, 128, 128), Target("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53")
    assert "parallel" in lw.compile(args, threads=2).script()
    calibrated(launch=1e9)
    assert "parallel" not in lw.compile(args, threads=2).script()
    assert Machine.of(arm).costs == costs.shipped_costs(arm)


def test_a_file_as_an_editor_saves_it_and_without_a_newer_cost_still_reads():
    fields = json.loads((path := calibrated(launch=1234)).read_text())
    del fields["costs"]["loop"]
    path.write_bytes(json.dumps(fields, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    found = Machine.of("llvm").costs
    assert (found.launch, found.loop) == (1234, costs.shipped_costs(Target("llvm")).loop)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("1234.0", "-1", "launch must be a positive number"),
        ("1234.0", "NaN", "launch must be a positive number"),
        ('"version": 1', '"version": 2', "its version is 2"),
        ("}", "", "Expecting"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(old, new, reason):
    path = calibrated(launch=1234)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(LoopwrightError, match=f"(?s){path.name}.*{reason}.*calibrate again"):
        lw.compile(matmul(8, 8, 8))
