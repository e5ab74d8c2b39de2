"""`rfactor` and `shard` let threads share a scatter, and must not change its answer."""

import operator

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import integers, run

PICKS = np.random.default_rng(0).integers(0, 11, 53).astype("int32")


def into_rows(combiner, dtype="float32", count=53):
    Base, Picks = te.placeholder((11, 5), dtype), te.placeholder((count,), "int32")
    New = te.placeholder((count, 5), dtype)
    Out = te.scatter(Base, New.shape, lambda i, j: ((Picks[i], j), New[i, j]), combiner, "Out")
    return te.create_schedule(Out.op), [Base, Picks, New, Out]


@pytest.mark.parametrize(
    ("combiner", "ufunc", "dtype"),
    [
        (te.sum, np.add, "float32"),
        (te.sum, np.add, "float16"),
        (lambda old, new: new + old, np.add, "uint8"),
        (operator.mul, np.multiply, "int32"),
        (te.min, np.minimum, "float64"),
        (te.max, np.maximum, "int8"),
        (operator.and_, np.bitwise_and, "int16"),
        (operator.and_, np.bitwise_and, "uint64"),
        (operator.and_, np.bitwise_and, "bool"),
        (operator.or_, np.bitwise_or, "bool"),
        (operator.xor, np.bitwise_xor, "int32"),
    ],
)
def test_private_copies_combine_with_the_base_once(combiner, ufunc, dtype):
    s, args = into_rows(combiner, dtype)
    part, _ = s[args[-1]].split(args[-1].op.axis[0], nparts=4)
    copies = s[s.rfactor(args[-1], part)]
    copies.parallel(copies.op.axis[0])
    copies.vectorize(copies.op.axis[-1])
    base, new = integers(11, 5, dtype=dtype), integers(53, 5, dtype=dtype)
    ufunc.at(expected := base.copy(), PICKS, new)
    np.testing.assert_array_equal(run(s, args, base, PICKS, new), expected)


@pytest.mark.parametrize("factor_axis", [0, -1])
def test_a_histogram_factored_twice_counts_any_number_of_labels(factor_axis):
    Labels = te.placeholder((te.var("n"),), "int32")
    Counts = te.scatter(
        te.compute((11,), lambda _: 0), Labels.shape, lambda i: (Labels[i], 1), te.sum
    )
    s = te.create_schedule(Counts.op)
    Parts = s.rfactor(Counts, s[Counts].split(Counts.op.axis[0], nparts=3)[0], factor_axis)
    Turns = s.rfactor(Parts, s[Parts].split(s[Parts].op.axis[1], 4)[1], 1)
    s[Turns].parallel(s[Turns].op.axis[1])
    for count in (0, 1, 12, 53):
        expected = np.bincount(PICKS[:count], minlength=11)
        np.testing.assert_array_equal(run(s, [Labels, Counts], PICKS[:count]), expected)


@pytest.mark.parametrize(("nparts", "dimension"), [(3, 0), (20, 0), (2, -1)])
def test_shards_keep_the_order_so_the_last_write_wins(nparts, dimension):
    s, args = into_rows(None)
    s[args[-1]].parallel(s.shard(args[-1], nparts, dimension))
    s[args[-1]].vectorize(args[-1].op.axis[1])
    expected, new = integers(11, 5), integers(53, 5)
    for pick, row in zip(PICKS, new, strict=True):
        expected[pick] = row
    exec(s.script(args), names := {"te": te})
    np.testing.assert_array_equal(
        run(names["schedule"](*args), args, integers(11, 5), PICKS, new), expected
    )


@pytest.mark.parametrize("pick", [-1, 11])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_index_out_of_range_fails_the_call_and_lands_in_no_other_part(is_sharded, pick):
    s, args = into_rows(te.sum)
    if is_sharded:
        s.shard(args[-1], 2)
    else:
        s.rfactor(args[-1], s[args[-1]].split(args[-1].op.axis[0], 30)[0])
    with pytest.raises(lw.LoopwrightError, match="range"):
        lw.build(s, args)(integers(11, 5), np.int32([*PICKS[1:], pick]), integers(53, 5))


@pytest.mark.parametrize("shape", [(20_001,), (1, 3, 9001), (te.var("n"), 7)])
def test_a_parallel_scatter_copies_all_of_a_large_base(shape):
    Base, Picks = te.placeholder(shape), te.placeholder((53,), "int32")
    zeros = (0,) * (len(shape) - 1)
    Out = te.scatter(Base, (53,), lambda i: ((*zeros, Picks[i] % 7), 1), te.sum)
    s = te.create_schedule(Out.op)
    s[Out].parallel(s.shard(Out, 2, -1))
    base = integers(*(n if isinstance(n, int) else 3000 for n in shape))
    np.add.at(expected := base.copy(), (*zeros, PICKS % 7), 1)
    assert str(lw.lower(s, [Base, Picks, Out])).count("parallel") == 2
    np.testing.assert_array_equal(
        run(s, [Base, Picks, Out], base, PICKS, shapes=[base.shape]), expected
    )


@pytest.mark.parametrize(
    ("combiner", "message"),
    [(None, "Out overwrites"), (operator.sub, "old - new"), (lambda a, b: a + 2 * b, "s.shard")],
)
def test_a_combiner_whose_order_matters_is_not_factored(combiner, message):
    s, (*_, Out) = into_rows(combiner)
    with pytest.raises(lw.ScheduleError, match=message):
        s.rfactor(Out, Out.op.axis[0])


def test_only_a_dimension_of_a_scatter_is_sharded():
    s, (*_, Out) = into_rows(te.sum)
    with pytest.raises(lw.ScheduleError, match="dimension must be at most 1"):
        s.shard(Out, 2, 2)
    Ones = te.compute((4,), lambda _: 1, name="Ones")
    with pytest.raises(lw.ScheduleError, match=r"Ones is not a te\.scatter"):
        te.create_schedule(Ones.op).shard(Ones, 2)
