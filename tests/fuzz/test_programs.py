"""Random programs under random schedules give what NumPy gives, interpreted and native."""

import random
from collections import Counter

import numpy as np
from hypothesis import given, note, settings
from hypothesis import strategies as st

import loopwright as lw
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.evolution import random_choice
from loopwright.autotune.search.space import RuleSpace
from loopwright.driver.artifacts import Constants, given_constants
from loopwright.ir.interpreter import TooLongError, interpret
from loopwright.ir.reference import Reference
from loopwright.ir.tensor import top_level_ops
from tests.fuzz.programs import RandomProgram
from tests.fuzz.schedules import random_schedule
from tests.support import call, poisoned, run


def assert_equal(arrays, expected, who):
    for pair in zip(arrays, expected, strict=True):
        got, wanted = (np.asarray(x, "f8" if "float" in x.dtype.name else None) for x in pair)
        np.testing.assert_array_equal(got, wanted, who, strict=True)


def try_pair(seed, note=print):
    """Returns what became of one program and schedule, unless that is a fault."""
    rng = random.Random(seed)
    with np.errstate(all="ignore"):
        program = RandomProgram(rng)
    args, inputs = program.args, [value.array for value in program.inputs]
    sizes = {x.symbol: x.number for value in program.inputs for x in value.sizes}

    def assert_right(arrays, who):
        assert_equal(arrays, [value.array for value in program.outputs], who)

    reference = Reference(
        {x: n for x, n in sizes.items() if isinstance(x, lw.ir.Var)}
        | dict(zip(args, inputs, strict=False))
    )
    for op in top_level_ops(lw.te.Program(args).operations):
        reference.run(op)
    assert_right([reference.arrays[x] for x in args[len(inputs) :]], "the reference")

    try:
        s = random_schedule(rng, args[len(inputs) :])
        note("\n".join([*(stage.definition() for stage in s.stages), str(s), str(sizes)]))
        lowered = lw.lower(s, args)
        kernel = lw.build(lowered, passes=lw.passes.CPU_PASSES)
    except lw.ScheduleError as error:
        note(str(error))
        return "refused"

    function = lowered.kernel
    outputs = [poisoned(value.array.shape, program.dtype) for value in program.outputs]
    values = dict(zip(function.params, [*inputs, *outputs], strict=True))
    given = given_constants(lowered)
    constants = Constants.of(lowered, given).values([x.array for x in given])
    values.update(zip(function.constants, constants, strict=True))
    values.update((size, sizes[size]) for size in function.sizes)
    outcome = "right"
    try:
        interpret(function, values, steps=20_000)
        assert_right(outputs, "the interpreter")
    except TooLongError:
        outcome = "right, too long to interpret"
    results = call(kernel, args, *inputs, shapes=[x.shape for x in outputs])
    assert_right(results if len(outputs) > 1 else [results], "native code")
    assert str(lw.ir.parse(str(function))) == str(function)
    return outcome


def test_no_schedule_changes_the_answer(capsys):
    outcomes = Counter()

    @given(st.integers(0, 2**48))
    def pair(seed):
        outcomes[try_pair(seed, note)] += 1

    pair()
    if outcomes.total() > 1000:
        with capsys.disabled():
            print(dict(outcomes))
    assert outcomes["refused"] < 0.05 * outcomes.total()


def try_rules(seed, note=print):
    """The model's pick for a random program, or a random point of its space, is never refused."""
    rng = random.Random(seed)
    with np.errstate(all="ignore"):
        program = RandomProgram(rng)
    space = RuleSpace(lw.te.Program(program.args), Machine.of("llvm", threads=2))
    candidate = space.picks(rng)[0] if rng.random() < 0.2 else None
    s = space.schedule(candidate or space.candidate(random_choice(space, ((0,),), rng)))
    note("\n".join([*(stage.definition() for stage in s.stages), s.script()]))
    inputs, wanted = ([x.array for x in values] for values in (program.inputs, program.outputs))
    got = run(s, program.args, *inputs, shapes=[array.shape for array in wanted])
    assert_equal(got if len(wanted) > 1 else [got], wanted, "native code")
    return "right"


@given(st.integers(0, 2**48))
@settings(max_examples=settings().max_examples // 6)
def test_whatever_the_tuner_offers_is_right(seed):
    try_rules(seed, note)
