"""State that stays inside an executable, and updates in place."""

import copy
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((2, count, 4)).astype(np.float32)


def decoder():
    x, past = G.input("x", (2, "new", 4)), G.input("past.0", (2, "old", 4))
    total = G.input("past.1", (4,))
    present = G.concatenate([past, x * 2], 1)
    outputs = {"y": G.sum(present, 1) + total, "present.0": present}
    return G.Graph([x, past, total], outputs | {"present.1": total + G.sum(x, (0, 1))})


def expected(*steps):
    before = np.concatenate([rows(0), *steps[:-1]], 1)
    return 2 * np.concatenate(steps, 1).sum(1) + before.sum((0, 1))


@pytest.fixture(scope="module")
def compiled():
    return decoder().compile(state={"past.*": "present.*"})


@pytest.fixture
def executable(compiled):
    compiled.reset()
    return compiled


def test_a_cache_is_appended_to_in_place_as_it_outgrows_its_buffers(executable):
    assert (list(executable.inputs), list(executable.outputs)) == (["x"], ["y"])
    assert not any("concatenate" in title for title in executable.kernels)
    steps = [rows(count, seed) for seed, count in enumerate((5, 1, 0, 70, 1, 200))]
    for n, x in enumerate(steps, 1):
        np.testing.assert_allclose(executable.run([x])[0], expected(*steps[:n]), atol=1e-3)
    np.testing.assert_array_equal(executable.state["past.0"], 2 * np.concatenate(steps, 1))


def test_copies_pickles_and_resets_go_on_from_the_same_state(executable):
    executable.run([rows(3)])
    state, twins = executable.state, [copy.copy(executable), pickle.loads(pickle.dumps(executable))]
    executable.run([rows(4)])
    executable.reset(state)
    for seed, twin in enumerate([*twins, executable]):
        x = rows(2, seed)
        np.testing.assert_allclose(twin.run([x])[0], expected(rows(3), x), atol=1e-5)


def test_a_run_that_fails_leaves_the_state(executable):
    executable.run([rows(3)])
    with pytest.raises(lw.LoopwrightError, match=r"the input x must be float32\[2, new, 4\]"):
        executable.run([rows(3)[:1]])
    np.testing.assert_allclose(executable.run([rows(1)])[0], expected(rows(3), rows(1)), atol=1e-5)


def test_state_names_are_checked():
    with pytest.raises(lw.LoopwrightError, match="there is no input 'cache"):
        decoder().compile(state={"cache.*": "present.*"})
    with pytest.raises(lw.LoopwrightError, match=r"y is float32\[2, 4\], so it cannot be past.1"):
        decoder().compile(state={"past.1": "y"})


def test_a_loop_fills_an_array_in_place():
    """With a copy in each step, this would move 40 GB."""
    count, step = 100_000, G.input("step", ())

    def fill(table, i):
        last = G.take(table, G.maximum(i - 1, 0))
        return G.dynamic_update_slice(table, G.reshape(last + step, 1), [i]), None

    table, _ = G.scan(fill, G.full(count, 0.0), G.arange(count))
    (got,) = G.Graph([step], table).compile().run([np.float32(2)])
    np.testing.assert_array_equal(got, 2 * np.arange(1, count + 1))


def test_an_update_keeps_an_array_that_is_read_later_and_checks_its_place():
    x, at = G.input("x", (4,)), G.input("at", (), "int64")
    doubled = x * 2
    changed = G.dynamic_update_slice(doubled, [7, 8], [at])
    graph, given = G.Graph([x, at], changed + G.flip(doubled)), np.arange(4, dtype=np.float32)
    executable = graph.compile()
    np.testing.assert_array_equal(executable.run([given, np.array(1)])[0], [6, 11, 10, 6])
    np.testing.assert_array_equal(graph.gradient().evaluate([given, np.array(1)])[0], [4, 2, 2, 4])
    for outside in (-1, 3):
        with pytest.raises(lw.LoopwrightError, match="start"):
            executable.run([given, np.array(outside)])
