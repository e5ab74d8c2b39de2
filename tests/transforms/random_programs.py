"""Random programs, run under `lw.jit` and in plain NumPy, with everything compared after each call.

    python -m tests.transforms.random_programs 20000

Their values are small whole numbers and halves, so that any order of additions gives the same.
"""

import argparse
import random
import sys
import textwrap
import types
import warnings
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy

import loopwright as lw
import loopwright.numpy as ours
from loopwright.transforms.jit import budget
from loopwright.transforms.jit.deferred import recording, segments

CALLS = 6
DTYPES = ["float64", "float32", "float32", "int64", "int32"]

# In each, {a}, {b} and {c} are arrays, which are 4 by 4 unless they have been made otherwise.
VALUES = """
{a} + {b}; {a} - {b}; {a} * {b} % 7; -{a}; abs({a}); {a} * {n} % 9; {n} - {a}; {a} // 2; {a} / 2
np.maximum({a}, {b}); np.where({a} > {n}, {b}, {c}); np.clip({a}, -1, {k}); ({a} @ {b}) % 5
{a}.copy(); np.array({a}); {a}.astype("float32"); np.roll({a}, {k}, 0); np.zeros_like({a})
{a} - {a}.max(); {a} + {b}.sum(0) % 3; {a} + {b}.min(1, keepdims=True); np.cumsum({a}, 1) % 8
np.concatenate([{a}.T, {b}.T])[2:6]; np.stack([{a}, {b}])[1]; np.sort({a}, 0); np.tril({a})
{a}[[0, 2, 2, {i}]]; {a}[np.argmax({b}, 0)]; np.take({a}, index, 1); {a} + {b}[{i}, {i}]
({a} < {k}) + {b}; {a} ** 2 % 11; np.ones((4, 4)) * {n}; np.arange(16.0).reshape(4, 4) - {a}
np.einsum("ij,kj->ik", {a}, {b}) % 5; np.dot({a}, {b}) % 3; np.outer({a}[0], {b}[1]) % 4
{a}.T; {a}[::-1]; {a}[:, ::-1]; {a}[...]; {a}.reshape(-1).reshape(4, 4); np.asarray({a})
{a}.T.reshape(4, 4); np.swapaxes({a}, 0, 1); np.broadcast_to({a}[1], (4, 4)); np.flip({a})
weights; model.w; table["w"]; helper({a}); model({a}); {a}.ravel().reshape(4, 4)
np.pad({a}[1:3], ((1, 1), (0, 0))); np.sign({a}) * {b}; np.real({a}); sum([{a}, {b}]) % 6
"""
RARE_VALUES = """
{a}[1:]; {a}[np.argmax({b}[0])]; {a}[{a} > 1]; {a}[:, : {k}]; {a} + 1j; {a}[index + {k}]
np.unique({a}); np.lib.stride_tricks.sliding_window_view({a}, 2, 0)[..., 0]; np.diagonal({a})
{a}.astype("uint8") < 64 * {k}; {a}.astype("int8") + 50 * {k}; {a}.astype(int) ** (index - {i})
{a} + rng.integers(0, 3, (4, 4)); np.linalg.inv(np.eye(4) * ({a}[0, 0] > 0)); {a}.sum()
"""
NUMBERS = """
2; -1; 0.5; scale; n; x; model.rate; table["k"]; math.floor(x); 2 ** ((n > 1) + (n > 2))
"""
RARE_NUMBERS = """
int({a}[0, 0]); float({a}.max()); len(log); count; math.sqrt(x * x) // (n - 1); next(ticks) % 3
"""
WRITES = """
{a} += {k}; {a} -= {b}; {a}[{i}] = {n}; {a}[1:3] = {b}[:2]; {a}[:, {i}] *= 2; {a}[...] = {v}
{a}[{i}, {i}] = {b}[0, 1]; {a}[{b} > 1] = {k}; {a}[index] = {b}; {a}.reshape(-1)[5] = {k}
{a}[{a} < 0] += 1; np.add({a}, {b}, out={c}); np.add.at({a}, index, 1); np.fill_diagonal({a}, {k})
{a}[1:] = {a}[:-1]; np.copyto({a}, {b}); {a}.sort(); {a} %= 5; {a}.flat[3] = 2; {a}[::2, 1:] -= 1
model.w = {v}; table["w"] = {v}; table["k"] = {n}
"""
EFFECTS = """
log.append({a}); log.append({a}.sum()); log.append(f"{{{a}[1, 1] + 0.0:.1f}}"); count += 1
model.rate = -model.rate; assert n < 3; history[len(history)] = [{v}]
"""
CONDITIONS = "n > 1; x < 0; scale == 2; {a}.sum() > 20; {a}[0, 0] < {b}[1, 1]; ({a} > 0).all()"

PRELUDE = """
import math

class Model:
    def __call__(self, x):
        return x * self.rate - self.w

def helper(x):
    return x + scale
"""


class Writer:
    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), ["a", "b", "c"]
        self.is_wild = self.rng.random() < 0.5  # the others have a chance to be proved pure

    def pick(self, usual, rare=None):
        text = rare if rare and self.is_wild and self.rng.random() < 0.2 else usual
        choice = self.rng.choice(
            [x.strip() for x in text.replace("\n", ";").split(";") if x.strip()]
        )
        return choice.format_map(self)

    def __getitem__(self, key):
        if key in "abc":
            return self.rng.choice(self.names)
        if key == "v":
            return self.pick(VALUES, RARE_VALUES)
        if key == "n":
            return f"({self.pick(NUMBERS, RARE_NUMBERS)})"
        return self.rng.choice(["0", "1", "-1", "3", "n"] if key == "i" else ["1", "2", "n"])

    def block(self, length, depth=0):
        lines = []
        for _ in range(length):
            if (draw := self.rng.random()) < 0.5:
                value, name = (
                    self["v"],
                    self.rng.choice(self.names) if depth else f"v{len(self.names)}",
                )
                self.names += [name] * (not depth)
                lines.append(f"{name} = {value}")
            elif draw < 0.8 or depth > 1:
                lines.append(self.pick(WRITES, EFFECTS))
            else:
                lines += self.compound(depth + 1)
        return lines

    def compound(self, depth):
        def body():
            return [f"    {x}" for x in self.block(self.rng.randint(1, 2), depth)]

        if (draw := self.rng.random()) < 0.4:
            return [f"for _ in range({self.rng.choice(['2', 'n', '5'])}):", *body()]
        if draw < 0.8 or not self.is_wild:
            test = self.pick(CONDITIONS if self.is_wild else "n > 1; x < 0")
            return [f"if {test}:", *body(), "else:", *body()]
        return ["try:", *body(), "except (IndexError, ValueError, TypeError):", *body()]

    def program(self):
        lines = ["global count", *self.block(self.rng.randint(2, 9))]
        lines.append(
            f"return {self.names[-1]}, {{'more': [{self['v']}, {self['n']}]}}, {self['a']}"
        )
        return "def f(a, b, c, index, n, x):\n" + textwrap.indent("\n".join(lines), "    ")


def history(source, seed, np, decorate, wrap):
    """All that can be seen after each call. `wrap` makes the arrays of the first kind."""
    rng, data = random.Random(seed), numpy.random.default_rng(seed)
    dtype, shares_ours = rng.choice(DTYPES), rng.choice([0, 0.5, 1, 1])

    def array():
        own = rng.choice(DTYPES) if rng.random() < 0.1 else dtype
        made = data.integers(-3, 6, (4, 4)).astype(own, order=rng.choice("CCCF"))
        return wrap(made) if rng.random() < shares_ours else made

    names = {"np": np, "scale": 2, "count": 0, "log": [], "history": {}, "weights": array()}
    names |= {"table": {"w": array(), "k": 1}, "ticks": iter(range(10**6))}
    exec(PRELUDE + source, names)
    names["model"] = model = names["Model"]()
    names["rng"], model.w, model.rate = np.random.default_rng(seed), array(), 2
    f, args = decorate(names["f"]), [array(), array(), array(), numpy.array([1, 0, 3, 1]), 1, 1.5]
    seen, results = [], []
    for _ in range(CALLS):
        try:
            results.append(f(*args))
        except Exception as error:
            kinds = IndexError, ValueError, TypeError, ArithmeticError, AssertionError, Exception
            results.append(next(x.__name__ for x in kinds if isinstance(error, x)))
        state = [names[x] for x in ("count", "log", "history", "weights", "table")]
        seen.append(described([results, args, state, vars(model)]))
        for x in arrays_in(results[-1]):  # which shows what it shares its memory with
            if x.flags.writeable and x.size:
                x[(0,) * x.ndim] = 3
        for x in arrays_in([args[:3], state, vars(model)]):
            if x.flags.writeable and x.dtype.kind in "if":
                x[...] = numpy.floor(numpy.array(x) + 1) % 7
        draw = rng.randrange(22)
        if draw < 3:
            args[draw] = array()
        elif draw < 7:
            args[4:] = rng.randrange(5), rng.choice([1.5, -2.0, 0.0, 2])
        elif draw < 9:
            args[1] = rng.choice([args[0], args[0][::-1], names["weights"]])
        elif draw < 12:
            names["scale"], model.rate, names["weights"] = rng.choice([2, 3, 0.5]), 1, array()
        elif draw == 12:
            args[3][2] = rng.choice([4, -4, -5, 2])
    return seen, f


def arrays_in(x):
    if isinstance(x, ours.ndarray):
        return [x]
    parts = x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else []
    return [y for part in parts for y in arrays_in(part)]


def described(x):
    if isinstance(x, ours.ndarray):
        return "array", str(x.dtype), x.shape, x.tolist()
    if isinstance(x, dict):
        return {key: described(value) for key, value in x.items()}
    return (type(x).__name__, [*map(described, x)] if isinstance(x, list | tuple) else x)


def interpreted(self, graph, cost, is_for_gpu):
    """In place of native code, which takes a thousand times as long to make."""

    def run(inputs):
        return [numpy.array(x, order="C") for x in graph.evaluate(inputs)]

    return types.SimpleNamespace(run=run)


def check(seed, is_native):
    """Returns the tier of the last call. Every recording is made out to be worth compiling."""
    source = Writer(seed).program()
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", lw.EagerWarning)
        stack.enter_context(mock.patch.object(segments, "MIN_ELEMENTS", 0))
        stack.enter_context(mock.patch.object(segments, "_MAX_PENALTY", 1e9 if seed % 4 else 64))
        stack.enter_context(mock.patch.object(recording, "_MAX_OPS", 48 if seed % 2 else 3))
        if not is_native:
            stack.enter_context(mock.patch.object(budget.Budget, "compile", interpreted))
        wanted, _ = history(source, seed, numpy, lambda f: f, lambda x: x)
        got, f = history(source, seed, ours, lw.jit, ours.array)
    for call, (a, b) in enumerate(zip(got, wanted, strict=True)):
        assert a == b, f"seed {seed}, call {call}:\n{source}\n{difference(a, b)}\n{f.explain()}"
    tier = "replayed" if "is replayed" in f.explain() else "deferred"
    return tier + " to an error" * (got[-1][1][0][1][-1][0] == "str")


def difference(a, b, path=()):
    is_nest = type(a) is type(b) and isinstance(a, list | tuple | dict) and len(a) == len(b)
    if is_nest and not (isinstance(a, tuple) and "array" in (a[0], b[0])):
        key = next(x for x in (a if isinstance(a, dict) else range(len(a))) if a[x] != b[x])
        return difference(a[key], b[key], (*path, key))
    return f"at {path}:\n{a}\nand in NumPy:\n{b}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--native", type=int, default=20, help="one in so many is compiled")
    options, counts = parser.parse_args(), Counter()
    for seed in range(options.first, options.first + options.count):
        try:
            counts[check(seed, seed % options.native == options.native - 1)] += 1
        except AssertionError as error:
            counts["wrong"] += 1
            print(error, end="\n\n", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
