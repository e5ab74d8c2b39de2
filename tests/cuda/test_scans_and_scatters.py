"""Running sums and scatters use the whole GPU."""

import re

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from tests.cuda.support import BX, TX, call, offered, run
from tests.support import integers


def most_threads(kernel):
    sizes = re.findall(r": (\d+) blocks of ([\d x]+) threads", kernel.get_source("cu"))
    return [int(blocks) * np.prod([int(n) for n in each.split(" x ")]) for blocks, each in sizes]


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((10_001,), 0, "float32"),
        ((4096,), 0, "int32"),
        ((3, 5000), 1, "float32"),
        ((700, 3), 0, "int8"),
        ((2, 100, 3), 1, "float16"),
    ],
)
def test_a_running_sum_matches_numpy(shape, axis, dtype):
    X, x = te.placeholder(shape, dtype), integers(*shape, dtype=dtype)
    args = [X, Y := ops.cumsum(X, axis)]
    for kernel in offered(args, count=2):
        assert len(most_threads(kernel)) <= 3
        np.testing.assert_array_equal(
            call(kernel, args, x), x.astype("i8").cumsum(axis).astype(Y.dtype)
        )


def test_a_running_sum_of_any_length():
    X = te.placeholder((te.var("n"),))
    kernel = lw.compile(args := [X, ops.cumsum(X)], "cuda")
    for n in (0, 1, 130, 9000):
        x = integers(n)
        np.testing.assert_array_equal(call(kernel, args, x, shapes=[(n,)]), x.cumsum())


def test_a_running_maximum_that_is_an_output_starts_from_its_first_row():
    X, State = te.placeholder((500, 2), name="X"), te.placeholder((500, 2))
    first = te.compute((1, 2), lambda _, j: X[0, j] * 2)
    step = te.compute((500, 2), lambda t, j: te.max(State[t - 1, j], X[t, j]))
    x = np.random.default_rng(0).standard_normal((500, 2), "f4")
    x[400, 1] = np.nan
    kernel = lw.compile(args := [X, te.scan(first, step, State)], "cuda")
    assert "__syncthreads" in kernel.get_source("cu")
    wanted = np.maximum.accumulate(np.concatenate([x[:1] * 2, x[1:]]))
    np.testing.assert_array_equal(call(kernel, args, x), wanted)


def scatter(count, bins, dtype="float32", combiner=te.sum):
    At, W = te.placeholder((count,), "int32", "At"), te.placeholder((count,), dtype, "W")
    start = te.placeholder((bins,), dtype, "Start")
    return [At, W, start, te.scatter(start, (count,), lambda i: (At[i], W[i]), combiner, name="H")]


@pytest.mark.sanitized
@pytest.mark.parametrize("bins", [37, 20_000])
@pytest.mark.parametrize(
    ("dtype", "combiner", "function"),
    [
        ("float32", te.sum, np.add),
        ("int64", te.sum, np.add),
        ("float64", te.max, np.maximum),
        ("int32", te.min, np.minimum),
    ],
)
def test_colliding_updates_are_atomic(bins, dtype, combiner, function):
    args = scatter(5001, bins, dtype, combiner)
    at = np.random.default_rng(0).integers(0, bins, 5001)
    w, start = integers(5001, dtype=dtype), integers(bins, dtype=dtype, seed=1)
    function.at(wanted := start.copy(), at, w)
    for kernel in offered(args, count=2):
        assert "lw_atomic" in kernel.get_source("cu")
        np.testing.assert_array_equal(call(kernel, args, at, w, start), wanted)


@pytest.mark.parametrize("scope", ["global", "shared"])
def test_atomic_sums_keep_subnormals_and_check_their_indices(scope):
    *_, H = args = scatter(100, 3)
    s = te.create_schedule(H.op)
    s.atomic(H, scope)
    for loop, thread in zip(s[H].split(s[H].loops[0], 32), (BX, TX), strict=True):
        s[H].bind(loop, thread)
    assert lw.check(s, args, target="cuda").is_interpreted
    at, w = np.arange(100) % 2, np.full(100, 2.0**-140, "f4")
    assert run(s, args, at, w, [0, 0, 1]).tolist() == [50 * 2.0**-140] * 2 + [1]
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        run(s, args, at + 2, w, [0, 0, 1])
    with pytest.raises(lw.ScheduleError, match="adds floats atomically"):
        lw.build(s, args, "cuda -deterministic=1")


@pytest.mark.parametrize(
    ("target", "dtype"), [("cuda -deterministic=1", "float32"), ("cuda", "float16")]
)
def test_without_atomics_private_copies_share_the_work(target, dtype):
    args = scatter(20_000, 16, dtype)
    kernel = lw.compile(args, target)
    assert "atomic" not in kernel.get_source("cu")
    assert min(most_threads(kernel)[1:]) >= 128
    at, w = np.random.default_rng(0).integers(0, 16, 20_000), integers(20_000)
    np.testing.assert_array_equal(call(kernel, args, at, w, np.zeros(16)), np.bincount(at, w))


def test_a_scatter_that_overwrites_keeps_its_order():
    args = scatter(500, 7, combiner=None)
    at, w, start = np.arange(500) % 5, np.arange(500), -np.ones(7)
    got = call(lw.compile(args, "cuda"), args, at, w, start)
    assert got.tolist() == [495, 496, 497, 498, 499, -1, -1]
    with pytest.raises(lw.ScheduleError, match="whose updates can be atomic"):
        te.create_schedule(args[-1].op).atomic(args[-1])


def test_a_cpu_refuses_to_race_on_an_atomic_scatter():
    *_, H = args = scatter(100, 3)
    s = te.create_schedule(H.op)
    s.atomic(H)
    s[H].parallel(s[H].loops[0])
    with pytest.raises(lw.ScheduleError, match="atomic only on a GPU"):
        lw.build(s, args)
