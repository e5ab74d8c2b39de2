"""What `lw.compile` picks for symbolic sizes, and how it shows its picks."""

import pickle
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright import ops, te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search import picking, versions
from loopwright.autotune.search.evolution import random_choice
from loopwright.autotune.search.tasks import spaces_of
from tests.support import call, integers, matmul

ROWS = te.var("rows")


def schedules_in(script):
    exec(script, names := {})
    return [function for name, function in names.items() if name.startswith("schedule")]


def test_the_script_gives_the_same_code_also_from_the_cache_or_a_pickle(monkeypatch):
    args = matmul(48, 50, 70)
    first = lw.compile(args)
    monkeypatch.setattr(picking, "_best_pick", None)
    for module in (first, lw.compile(args), pickle.loads(pickle.dumps(first))):
        (schedule,) = schedules_in(module.script())
        assert lw.build(schedule(*args), args).get_source() == first.get_source()


def test_the_script_reaches_the_stages_that_a_primitive_added():
    S, V, k = te.placeholder((200, 200)), te.placeholder((200, 32)), te.reduce_axis((0, 200))
    Masked = te.compute(S.shape, lambda i, j: te.if_then_else(j <= i, S[i, j], 0.0))
    args = [S, V, te.compute(V.shape, lambda i, d: te.sum(Masked[i, k] * V[k, d], axis=k))]
    module = lw.compile(args)
    (schedule,) = schedules_in(module.script())
    assert "skip_masked" in module.script()
    assert lw.build(schedule(*args), args).get_source() == module.get_source()


def test_each_function_of_a_module_has_its_own_script():
    X = te.placeholder((64,), name="X")
    module = lw.compile({"f": [X, ops.relu(X)], "g": [X, ops.exp(X)]})
    assert "(X, relu)" in module["f"].script() and "(X, exp)" in module["g"].script()


def test_a_module_of_the_users_schedule_has_no_script():
    args = matmul(2, 2, 2)
    with pytest.raises(lw.LoopwrightError, match="did not choose"):
        lw.build(te.create_schedule(args[-1]), args).script()


def test_a_product_gets_a_schedule_for_few_rows_and_one_for_many():
    args, b = matmul(ROWS, 700, 900), integers(700, 900)
    kernel = lw.compile(args, threads=2)
    few, *_, many = (str(lw.lower(f(*args), args)) for f in schedules_in(kernel.script()))
    assert "packed" not in few and "packed" in many
    for a in (integers(rows, 700) for rows in (0, 1, 3, 7, 64, 301)):
        np.testing.assert_array_equal(call(kernel, args, a, b, shapes=[(len(a), 900)]), a @ b)


def test_the_schedules_share_one_packed_copy_of_large_weights():
    X, weights = te.placeholder((ROWS, 1000)), integers(1152, 1000)
    kernel = lw.compile([X, ops.dense(X, te.constant(weights))], threads=2)
    assert len(schedules_in(kernel.script())) > 1
    assert len(pickle.dumps(kernel)) < 1.5 * weights.nbytes
    for x in (integers(rows, 1000) for rows in (1, 5, 100)):
        np.testing.assert_array_equal(kernel(x), x @ weights.T)


@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 768), (ROWS, te.var("columns"))])
def test_an_elementwise_program_gets_one_schedule_which_uses_the_threads(shape):
    X = te.placeholder(shape)
    script = lw.compile([X, ops.gelu(X)], threads=2).script()
    assert len(schedules_in(script)) == 1 and "parallel" in script


def test_sizes_that_no_call_could_have_are_not_tuned():
    n, taps = te.var("n"), te.var("taps")
    X, W, k = te.placeholder((n,)), te.placeholder((taps,)), te.reduce_axis((0, taps))
    Y = te.compute((n - taps + 1,), lambda i: te.sum(X[i + k] * W[k], axis=k))
    found = versions.typical_sizes(te.Program([X, W, Y]), Machine.of("llvm", 2))
    assert found and all(sizes[n] >= sizes[taps] for sizes in found)
    x, w = integers(300), integers(9)
    np.testing.assert_array_equal(lw.compile([X, W, Y])(x, w), np.correlate(x, w))


def test_sizes_that_the_tuner_chose_must_also_serve_those_in_between():
    A, B = te.placeholder((te.var("n"), 1024)), te.placeholder((1024, 1024))
    k = te.reduce_axis((0, 1024))
    C = te.compute(A.shape, lambda i, j: te.sum(A[i, k] * B[k, j], axis=k))

    def kept(sizes):
        spaces = [x for x, _ in spaces_of([A, B, C], Machine.of("llvm", 2), sizes, {}, True)]
        space, rng = spaces[len(spaces) // 2], random.Random(0)
        pick = space.picks(rng)[0]
        others = (space.candidate(random_choice(space, pick.choice, rng)) for _ in range(200))
        assert space.carries_over(pick, pick)
        return sum(space.carries_over(x, pick) for x in others)

    assert 0 < kept(None) < kept({"n": [4, 16, 64]}) == 200
