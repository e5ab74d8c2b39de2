"""Wherever a program keeps its state, `lw.jit` sees it change.

Each program takes a decorator and yields its results, which must not depend on the decorator.
"""

import collections
import dataclasses
import functools
import heapq
import itertools
import json
import math
import os
import random
import tempfile
import types
import typing
import warnings
from math import cos
from unittest import mock

import numpy
import pytest
import scipy.sparse
import sklearn.linear_model

import loopwright as lw
import loopwright.numpy as np

X = numpy.linspace(-1, 2, 6)
REPLAYED, OTHERS = [], []


def replayed(program):
    REPLAYED.append(program)


def other(program):
    OTHERS.append(program)


class Layer:
    def __init__(self):
        self.w = np.ones(6)


@other
def slots(jit):
    @dataclasses.dataclass(slots=True)
    class State:
        w: object
        scale: float = 1.0

    state = State(np.ones(6))

    @jit
    def f(x):
        state.w = state.w + x * state.scale

    for _ in range(4):
        f(X)
        yield state.w
        state.w, state.scale = state.w * 2, state.scale + 1


@replayed
def attributes_of_a_class(jit):
    class Totals:
        total = np.zeros(6)

    @jit
    def f(x):
        Totals.total = Totals.total + x

    for _ in range(3):
        f(X)
        yield Totals.total


@other
def defaults_and_partials(jit):
    w, params = numpy.ones(6), {"w": np.ones(6)}
    f = jit(lambda x, w=w, rng=numpy.random.default_rng(0): x * (w * 2) + rng.random(6))  # noqa: B008
    g = jit(functools.partial(lambda w, params, x: x * (w * 2) + params["w"], w, params))
    for _ in range(3):
        yield f(X), g(X)
        w += 1
        params["w"] = params["w"] + 1


@other
def containers(jit):
    class Settings(dict):
        pass

    key, member, settings = Layer(), Layer(), Settings()
    rates, members, recent = {key: 2.0}, {member}, collections.deque([np.ones(6)], 2)
    named, settings.scale = collections.UserDict(w=np.ones(6)), 1.0
    functions = [
        jit(lambda x: sum(x * layer.w * rate for layer, rate in rates.items())),
        jit(lambda x: sum(x * layer.w for layer in members)),
        jit(lambda x: x * recent[-1]),
        jit(lambda x: x * named["w"]),
        jit(lambda x: x * settings.scale),
    ]
    for n in range(2):
        yield [f(X) for f in functions]
        key.w = member.w = named["w"] = X + n
        recent.append(X + n)
        settings.scale += 1


@other
def reflection(jit):
    model = types.SimpleNamespace(W0=np.ones(6), W1=np.ones(6))
    f = jit(lambda x: sum(x * getattr(model, f"W{n}") for n in range(2)))
    g = jit(lambda x: sum(x * w for w in vars(model).values()))
    for _ in range(2):
        yield f(X), g(X)
        model.W1 = model.W1 + 1


@replayed
def constructors_rules_and_attributes_of_functions(jit):
    scale, reverse = [1.0], lw.custom_derivative(lambda x: x * 1)
    reverse.defvjp(lambda g, result, x: -scale[0] * g)

    class Scaled:
        def __init__(self, x):
            self.x = x * scale[0]

    def scaled(x):
        return x * scaled.by

    functions = [jit(lambda x: Scaled(x).x), jit(scaled), jit(lw.grad(lambda x: reverse(x).sum()))]
    for n in range(4):
        scale[0] = scaled.by = n // 2 + 2.0
        yield [f(X) for f in functions]


@other
def arrays_that_cannot_be_inputs(jit):
    waves, words = np.ones(6) * 1j, np.array(list("abcabc"))
    f = jit(lambda x: x * (words == "a") + np.abs(waves))
    for _ in range(2):
        yield f(X)
        waves[:], words[1] = 2j, "a"


@other
def a_rate_that_only_one_path_uses(jit):
    state = {"rate": 1.0}

    @jit
    def f(x):
        state["rate"] *= 0.5
        return x * state["rate"] if x.sum() > 5 else x

    return [f(X + n * 0.2) for n in range(4)]


@other
def an_object_that_counts_its_steps(jit):
    optimizer = types.SimpleNamespace(steps=0)

    @jit
    def f(x):
        optimizer.steps += 1
        return x * 2

    for _ in range(4):
        f(X)
        yield optimizer.steps


@other
def integers_past_int64(jit):
    seed = [12345]

    @jit
    def f(x, n):
        seed[0] = (seed[0] * 6364136223846793005 + 1) % 1000003
        return x * seed[0] + n**30 / 1e20 + 2**-n

    return [f(X, n) for n in range(3, 8)]


@replayed
def views_that_outlive_the_call(jit):
    state, given = {"flat": np.zeros(6)}, numpy.zeros(6)

    @jit
    def f(x):
        state["flat"] = state["flat"] + x
        state["w"] = state["flat"][:3]
        return x.reshape(2, 3)[1]

    for _ in range(3):
        f(given)[:] += 1
        state["w"] += 1
        yield state["flat"], given


@other
def a_schedule_written_with_math(jit):
    state = {"t": 0}

    @jit
    def f(x):
        state["t"] += 1
        result = x * math.sqrt(1 - 0.99 ** state["t"]) * cos(math.pi * state["t"] / 20)
        assert result.dtype == "float32"
        return result

    return [f(X.astype("f4")) for _ in range(12)]


@other
def a_count_that_is_returned(jit):
    count = 0

    @jit
    def f():
        nonlocal count
        count += 1
        return count

    return [f() for _ in range(4)]


@other
def a_count_in_an_argument(jit):
    @jit
    def f(x, state):
        state["steps"] += 1
        return x + 1

    state = {"steps": 0}
    for _ in range(4):
        f(X, state)
        yield state["steps"]


@other
def a_count_that_only_some_traces_read(jit):
    state = {"steps": 0}

    @jit
    def f(x, reads):
        state["steps"] += 1
        return x * state["steps"] if reads else x + 1

    g = jit(lambda x: x * state["steps"])
    return [(f(X, reads), g(X)) for reads in (False, True, False, False, True)]


@other
def names_made_of_integers(jit):
    weights = {f"layer{n}": X + n for n in range(6)}

    @jit
    def f(x, n):
        print(n)
        return x * weights[f"layer{n}"] + weights["layer" + str(x.argmax())]

    return [f(numpy.roll(X, n // 4), n) for n in range(6)]


@other
def a_log_that_is_read(jit):
    for use in (len, sum, np.sum, lambda log: log[-1]):
        log = [1] * (2000 if use is len else 1)

        @jit
        def f(x, log=log, use=use):
            before = use(log)
            log.append(before + 1)
            return x * before

        yield [f(X) for _ in range(3)]


@other
def a_log_that_another_function_reads(jit):
    log = []
    f, g = jit(lambda x: log.append(1) or x + 1), jit(lambda x: x * len(log))
    return [(f(X), g(X)) for _ in range(3)]


@other
def a_matrix(jit):
    matrix = numpy.arange(4.0).reshape(2, 2).view(numpy.matrix)
    f = jit(lambda x: (matrix * x, x * matrix, (matrix + x) * x))
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        return [f(np.array([[1.0, 2], [n, 4]])) for n in range(2)]


@other
def iterators(jit):
    steps = itertools.count(1)
    f = jit(lambda x: x / next(steps))
    return [f(X) for _ in range(3)]


@other
def the_random_module_of_numpy(jit):
    numpy.random.seed(0)
    f = jit(lambda x: x * numpy.random.rand(6))
    return [f(X) for _ in range(3)]


@other
def state_by_identity(jit):
    params, velocities = [np.ones(6), np.zeros(6)], {}

    @jit
    def step(x):
        for w in params:
            velocities[id(w)] = 0.9 * velocities.get(id(w), 0) + x
            w -= velocities[id(w)]

    for _ in range(3):
        step(X)
        yield params


@replayed
def classes_with_bases_properties_and_operators(jit):
    class Base:
        gain = 2.0

        def __call__(self, x):
            return x @ self.w * self.gain

    class Pair(typing.NamedTuple):
        first: object
        second: object

    class Dense(Base):
        def __init__(self):
            self.w, self.__private, self.epoch = np.eye(6), 1.0, 0

        @property
        def bias(self):
            return self.__private

        @staticmethod
        def squash(x):
            return np.tanh(x)

        def __call__(self, x):
            return Pair(self.squash(super().__call__(x)) + self.bias, x)

    layer = Dense()
    f = jit(layer)
    for n in range(8):
        result = f(X)
        yield result.first, result.second * (type(result) is Pair)
        layer.epoch += 1  # which it does not read
        layer.w += 1
        if n == 1:
            layer.gain = 3.0
        if n == 3:
            Dense.squash = staticmethod(np.sin)


@replayed
def state_that_is_bound_anew(jit):
    total, layer, table = np.zeros(6), Layer(), {"w": np.ones(6)}

    @jit
    def f(x):
        nonlocal total
        total, layer.w, table["w"] = total + x, layer.w * 2, total

    for _ in range(4):
        f(X)
        yield total, layer.w, table["w"]


@replayed
def two_names_for_one_object(jit):
    first, second = Layer(), Layer()

    @jit
    def f(a, b):
        a.w = a.w + 1
        return b.w * 2

    return [f(first, x) for x in (second, second, first, first, second, first)]


@replayed
def a_function_that_is_replaced(jit):
    module = types.ModuleType("settings")
    f = jit(lambda x: module.activation(x) * getattr(module, "gain", 1))
    for n, module.activation in enumerate([np.tanh, np.tanh, np.sin, np.sin, abs, abs, abs, abs]):
        if n == 6:
            module.gain = 2
        yield f(X)


@other
def what_lives_outside_the_process(jit):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        path, table = f"{folder}/w.npy", [1.0] * 1001
        functions = [
            jit(lambda x: x * random.random()),
            jit(lambda x: x * np.load(path)),
            jit(lambda x: x * float(os.environ["RATE"])),
            jit(lambda x: x * table[0]),
            jit(lambda x: x * isinstance(table, list)),
        ]
        random.seed(0)
        for n in range(4):
            numpy.save(path, n)
            os.environ["RATE"], table[0] = str(n), n
            yield [f(X) for f in functions]


@other
def objects_of_libraries(jit):
    matrix, model = scipy.sparse.csr_array(numpy.eye(6)), sklearn.linear_model.Ridge()
    f, g = jit(lambda a, x: a @ np.tanh(x)), jit(lambda x: model.predict(np.tanh(x)[:, None]))
    for n in range(4):
        model.fit(X[:, None], X * n)
        matrix *= 2
        yield f(matrix, X), g(X)


@other
def a_cache(jit):
    calls = itertools.count()
    cached = functools.lru_cache(lambda n: next(calls))
    f = jit(lambda x: x * cached(1))
    for _ in range(4):
        yield f(X)
        cached.cache_clear()


@other
def a_write_through_another_view(jit):
    @jit
    def f(u, windows):
        u += 1
        return windows.sum(1)

    for u in (np.zeros(7), numpy.zeros(7)):
        for module in (np, numpy):
            windows = module.lib.stride_tricks.sliding_window_view(u, 2)
            yield [f(u, windows) for _ in range(3)]


def check(program):
    made = []

    def jit(f):
        made.append(lw.jit(f))
        return made[-1]

    ours, theirs = ([numpy.array(x) for x in program(own)] for own in (jit, lambda f: f))
    numpy.testing.assert_allclose(ours, theirs, 1e-6, 1e-7)
    return made


@pytest.mark.parametrize("program", REPLAYED)
def test_a_replay_follows_it(program):
    for f in check(program):
        assert "is replayed" in f.explain(), f.explain()


@pytest.mark.parametrize("program", OTHERS)
def test_it_is_followed(program):
    assert check(program)


def test_a_mapped_file_is_read_afresh(tmp_path):
    data, f = numpy.memmap(tmp_path / "data", "f8", "w+", shape=6), lw.jit(lambda x: (x * 2).sum())
    for n in range(3):
        data[:] = n
        assert f(data) == 12 * n


def test_a_mask_is_never_lost():
    masked, f = numpy.ma.array(X, mask=X > 0), lw.jit(lambda x: (np.tanh(x) * masked).sum())
    assert [f(X) for _ in range(3)] == pytest.approx([(numpy.tanh(X) * masked).sum()] * 3)
    with pytest.raises(lw.LoopwrightError, match="would lose its mask"):
        lw.grad(lambda x: (x * masked).sum())(X)
    with pytest.raises(lw.LoopwrightError, match="would lose its mask"):
        lw.grad(np.sum)(masked)


@pytest.mark.parametrize(
    "use", [lambda x: heapq.heappush(x, -len(x)), lambda x: x.append(json.dumps(x))]
)
def test_a_log_can_go_to_code_that_takes_only_a_true_list(use):
    def program(jit):
        log = []

        @jit
        def f(x):
            log.append(1)
            use(log)
            return x * np.random.rand()

        np.random.seed(0)
        return [f(X).tolist() for _ in range(3)], log

    assert program(lw.jit) == program(lambda f: f)


def test_a_type_error_beside_a_log_is_the_functions_own():
    log = []

    @lw.jit
    def f(x, scale):
        log.append(1)
        return x * len(scale)

    f(X, "ab")
    with pytest.raises(TypeError, match="has no len"):
        f(X, None)
    assert f(X, "abc").tolist() == (X * 3).tolist()


def test_a_log_matches_the_pattern_of_a_list():
    log = []

    @lw.jit
    def f(x):
        log.append(1)
        match log:
            case [*items]:
                return x * len(items)

    assert [f(X)[-1] for _ in range(3)] == [2, 4, 6]
