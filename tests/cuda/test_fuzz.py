"""Random programs under random GPU schedules give what NumPy gives."""

import math
import random
from collections import Counter

import numpy as np
from hypothesis import example, given, note, settings
from hypothesis import strategies as st

import loopwright as lw
from loopwright import ops, te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.evolution import random_choice
from loopwright.autotune.search.space import RuleSpace
from loopwright.ir.expr import as_int
from loopwright.ir.tensor import Compute, Scan
from tests.cuda.support import BX, BY, BZ, TX, TY, TZ, VTHREAD, call, run
from tests.fuzz import schedules
from tests.fuzz.programs import RandomProgram
from tests.fuzz.test_programs import assert_equal
from tests.support import integers, plainly

EXAMPLES = settings(max_examples=settings().max_examples // 8)


def random_gpu_schedule(rng, outputs):
    s = te.create_schedule(outputs)
    for _ in range(rng.choice((1, 3, 6, 10))):
        if stages := schedules.scheduled(s):
            rng.choice(RESHAPES)(rng, s, rng.choice(stages))
    # The longest loop that each direction may take. Together they stay within a block.
    limits = dict(zip((TX, TY, TZ), rng.choice(BLOCK_SHAPES), strict=True))
    for stage in reversed(schedules.scheduled(s)):
        is_fixed = stage in s.output_stages or stage in s.updates or isinstance(stage.op, Scan)
        if not is_fixed:
            schedules.place(rng, s, stage)
        if not (stage.is_inlined or isinstance(stage.op, Scan)):
            bind(rng, stage, limits)
    return s


def bind(rng, stage, limits):
    around, parent = [], stage
    while parent.attach_point:
        parent, axis = parent.attach_point
        around += (parent.kinds.get(x) for x in parent.loops[: parent.position(axis) + 1])
    if stage.attach_point:
        stage.set_scope(rng.choice(("shared", "shared", "global", "local")))
        if rng.random() < 0.4:
            stage.double_buffer()
    tags = [TX, TY, TZ, VTHREAD, VTHREAD] + [BX, BY, BZ] * (not stage.attach_point)
    tags = [tag for tag in tags if stage.scope != "local" or tag.kind not in around]
    for tag in rng.sample(tags, rng.randint(0, len(tags))):
        can_reduce = tag in limits and isinstance(stage.op, Compute)
        can_divide = stage.scope != "local" or tag is VTHREAD
        loops = [x for x in stage.loops if x not in set(stage.bound)]
        if loops := [x for x in loops if (can_reduce if x.reduces else can_divide)]:
            loop, limit = rng.choice(loops), limits.get(tag, 3 if tag is VTHREAD else math.inf)
            if (as_int(loop.extent) or 10**6) > limit:
                loop = stage.split(loop, limit)[1]
            stage.bind(loop, tag)
    if not (stage.attach_point or stage.bound):
        stage.bind(stage.fuse(), rng.choice((BX, TX)))
    for loop in stage.loops[-2:]:
        is_short = (as_int(loop.extent) or 99) <= 8 and isinstance(stage.op, Compute)
        if loop not in set(stage.bound) and is_short and rng.random() < 0.5:
            rng.choice((stage.vectorize, stage.vectorize, stage.unroll))(loop)


RESHAPES = [*schedules.RESHAPES, schedules.cache_read, schedules.cache_read]
BLOCK_SHAPES = [(32, 2, 2), (5, 7, 2), (4, 4, 4), (40, 3, 1), (11, 2, 3), (2, 2, 2)]


def random_program(rng):
    with np.errstate(all="ignore"):
        program = RandomProgram(rng)
    inputs, wanted = ([x.array for x in values] for values in (program.inputs, program.outputs))
    return program.args, inputs, wanted


def assert_gives(kernel, args, inputs, wanted):
    got = call(kernel, args, *inputs, shapes=[array.shape for array in wanted])
    assert_equal(got if len(wanted) > 1 else [got], wanted, "the GPU")


def try_pair(seed, note=print):
    rng = random.Random(seed)
    args, inputs, wanted = random_program(rng)
    try:
        s = random_gpu_schedule(rng, args[len(inputs) :])
        note("\n".join([*(stage.definition() for stage in s.stages), s.script()]))
        kernel = lw.build(s, args, "cuda")
    except lw.ScheduleError as error:
        note(str(error))
        return "refused"
    function = lw.lower(s, args).kernel
    assert str(lw.ir.parse(str(function))) == str(function)
    assert_gives(kernel, args, inputs, wanted)
    return "right"


def offered(rng, args, note):
    """The model's pick, or a random point of the tuner's space."""
    space = RuleSpace(te.Program(args), Machine.of("cuda"))
    candidate = rng.choice(space.picks(rng))
    if rng.random() < 0.8:
        candidate = space.candidate(random_choice(space, candidate.choice, rng))
    s = space.schedule(candidate)
    note("\n".join([*(stage.definition() for stage in s.stages), str(candidate.identity)]))
    return s


def try_rules(seed, note=print):
    rng = random.Random(seed)
    args, inputs, wanted = random_program(rng)
    assert_gives(lw.build(offered(rng, args, note), args, "cuda"), args, inputs, wanted)
    return "right"


def try_operator(seed, note=print):
    """Random programs are too small for tiles, so these are real operators at awkward sizes."""
    rng = random.Random(seed)
    dtype = rng.choice(("float32", "float32", "float16", "float16", "bfloat16", "int32", "float64"))
    m, k, n = (rng.choice((1, 3, 16, 17, 24, 32, 48, 49, 64, 70, 128)) for _ in range(3))
    side, window, stride = rng.choice((5, 8, 9)), rng.choice((1, 3)), rng.choice((1, 2))
    shapes, define = rng.choice(
        [
            ([(m, k), (k, n)], ops.matmul),
            ([(2, m, k), (k, n)], ops.matmul),
            ([(m, k), (n, k), (n,)], lambda *x: ops.relu(ops.dense(*x))),
            ([(k, m), (k, n)], lambda a, b: ops.matmul(ops.transpose(a), b)),
            ([(m, k)], lambda a: ops.matmul(a, ops.transpose(a))),
            (
                [(2, min(k, 32), side, side), (m, min(k, 32), window, window)],
                lambda x, w: ops.conv(x, w, None, stride, 1),
            ),
            ([(3, m, n)], lambda x: ops.transpose(x, rng.sample(range(3), 3))),
            ([(3, m, n)], lambda x: ops.max(x, rng.choice((None, 0, 1, 2, (1, 2), (0, 2))))),
            ([(3, m, n)], lambda x: ops.subtract(x, ops.max(x, rng.choice((2, (1, 2))), True))),
        ]
    )
    symbols = {size: te.var(f"n{size}") for size in (m, n, k) if size > 3 and rng.random() < 0.15}
    symbols = {} if len(shapes[0]) == 4 else symbols
    given = [te.placeholder([symbols.get(x, x) for x in shape], dtype) for shape in shapes]
    args = [*given, define(*given)]
    inputs = [integers(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]
    sizes = {var: size for size, var in symbols.items()}
    shapes = [[sizes.get(x, x) for x in args[-1].shape]]
    got = run(offered(rng, args, note), args, *inputs, shapes=shapes)
    assert_equal([got], [plainly(args, *inputs, shapes=shapes)], "the GPU")
    return "right"


def test_no_gpu_schedule_changes_the_answer():
    outcomes = Counter()

    @given(st.integers(0, 2**48))
    @example(1208)  # a range that begins at data
    @EXAMPLES
    def pair(seed):
        outcomes[try_pair(seed, note)] += 1

    pair()
    assert outcomes["refused"] < 0.3 * outcomes.total()


@given(st.integers(0, 2**48), st.sampled_from([try_rules, try_operator]))
@EXAMPLES
def test_whatever_the_tuner_offers_is_right(seed, attempt):
    attempt(seed, note)
