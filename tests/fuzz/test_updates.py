"""Under any schedule, an output that overwrites its input gets the values that it would alone."""

import random

import numpy as np
from hypothesis import given, note, settings
from hypothesis import strategies as st

import loopwright as lw
from loopwright import te
from tests.fuzz.schedules import random_schedule
from tests.support import fenced, integers, plainly


def random_update(rng):
    """Returns an input, and outputs of its shape. Most reads are of the element being written."""
    shape = [rng.choice([1, 2, 5, 8, 13]) for _ in range(rng.randint(1, 3))]
    tensors = [te.placeholder(shape, "int32", name="Old")]

    def term(index):
        source, index, d = rng.choice(tensors), list(index), rng.randrange(len(shape))
        k = te.reduce_axis((0, shape[d]), "k")
        moved = [index[d] + 1, index[d] - 1, index[d] // 2, shape[d] - 1 - index[d], 0, k]
        index[d] = rng.choice([*moved, index[d - 1], index[d] // 4 * 4, *[index[d]] * 10])
        value = te.extend(source, rng.choice(["constant", "constant", "edge"]))(*index)
        return te.sum(value, axis=k) if index[d] is k else value

    for _ in range(rng.randint(1, 3)):
        count = rng.choice([1, 1, 2])
        made = te.compute(shape, lambda *i, n=count: [term(i) * 3 + term(i) for _ in range(n)])
        tensors += made if count > 1 else [made]
    return tensors[0], list(tensors[-1].op.outputs)


def try_update(seed, note=print):
    rng = random.Random(seed)
    Old, outputs = random_update(rng)
    args, New, old = [Old, *outputs], rng.choice(outputs), integers(*Old.shape, dtype="int32")
    try:
        s = random_schedule(rng, outputs)
        note(str(lowered := lw.lower(s, args, in_place={New: Old})))
        kernel = lw.build(lowered)
    except lw.ScheduleError:
        return "refused"
    other = kernel(array := fenced(old))
    found = [array if x is New else other for x in outputs]
    np.testing.assert_array_equal(found if len(found) > 1 else array, plainly(args, old))
    return "copied" if "Old.old" in str(lowered) else "in place"


@given(st.integers(0, 2**48))
@settings(max_examples=settings().max_examples // 8)
def test_no_schedule_reads_what_it_has_overwritten(seed):
    try_update(seed, note)
