"""Random programs of several stages, with the values that they must give.

A stage is written once, as a function of a *language* and its indices. `Symbols` makes that a
te.compute. `Numbers` runs it element by element on NumPy's scalars, and uses nothing of Loopwright.
"""

import functools
import operator
from dataclasses import dataclass
from functools import partial

import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16)
import numpy as np

from loopwright import te

DTYPES = ["float32"] * 8 + ["float64", "float16", "bfloat16", "int32", "int8", "uint16", "int64"]
LARGEST = 500  # elements in a tensor
BOUND = 64  # on a float that is read, so that sums of products are exact in any order


@dataclass(eq=False)
class Size:
    number: int
    symbol: object

    def combined(self, other, how):
        other = other if isinstance(other, Size) else Size(other, other)
        return Size(how(self.number, other.number), how(self.symbol, other.symbol))


@dataclass(eq=False)
class Value:
    tensor: te.Tensor
    array: np.ndarray
    sizes: tuple

    @functools.cached_property
    def is_large(self):
        return "float" in self.tensor.dtype and (abs(self.array.astype("f8")) > BOUND).any()


def argmax_of(x, y):
    keep = te.any(x[1] > y[1], te.all(x[1] == y[1], x[0] < y[0]))
    return te.if_then_else(keep, x[0], y[0]), te.if_then_else(keep, x[1], y[1])


ARGMAX = te.comm_reducer(argmax_of, lambda i, v: (te.max_value(i), te.min_value(v)), "argmax")


class Language:
    def __init__(self, dtype):
        self.dtype = dtype

    def read(self, value, *indices):
        element = self.element(value, indices)
        if value.is_large:
            element = self.max(self.min(element, self.cast(BOUND)), self.cast(-BOUND))
        return element


class Symbols(Language):
    min, max = te.min, te.max

    def size(self, size):
        return size.symbol

    def element(self, value, indices):
        return value.tensor[indices] if indices else value.tensor()

    def index(self, value, *indices):
        return value.tensor(*indices)

    def cast(self, number):
        return (te.const(number) if isinstance(number, int | float) else number).astype(self.dtype)

    def where(self, condition, then, otherwise):
        return te.if_then_else(condition, then(), otherwise())

    def reduce(self, name, ranges, term, where=None, init=None):
        axes = []
        for n, ends in enumerate(ranges):
            axes.append(te.reduce_axis(ends(*axes), name=f"k{n}"))
        return getattr(te, name)(term(*axes), axes, where and where(*axes), init)

    def argmax(self, count, term):
        k = te.reduce_axis((0, count), name="k")
        position, value = ARGMAX((k, term(k)), axis=k)
        return self.cast(position), value


class Numbers(Language):
    min, max = np.minimum, np.maximum

    def size(self, size):
        return size.number

    def element(self, value, indices):
        assert all(i >= 0 for i in indices)
        return value.array[indices]

    def index(self, value, *indices):
        return int(value.array[indices])

    def cast(self, number):
        return np.asarray(number).astype(self.dtype)[()]

    def where(self, condition, then, otherwise):
        return then() if condition else otherwise()

    def reduce(self, name, ranges, term, where=None, init=None):
        points = [()]
        for ends in ranges:
            points = [(*point, k) for point in points for k in range(*ends(*point))]
        terms = [term(*point) for point in points if not where or where(*point)]
        terms += [] if init is None else [init]
        if name == "sum":
            return self.cast(np.array(terms, "f8" if "float" in self.dtype else "i8").sum())
        if terms:
            return functools.reduce(getattr(self, name), terms)
        limits = (-np.inf, np.inf) if "float" in self.dtype else None
        return self.cast(
            (limits or (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max))[name == "min"]
        )

    def argmax(self, count, term):
        terms = [term(k) for k in range(count)]
        return self.cast(np.argmax(np.array(terms, "f8"))), max(terms)


class RandomProgram:
    """`args` are the `inputs` and then the `outputs`."""

    def __init__(self, rng):
        self.rng, self.dtype = rng, rng.choice(DTYPES)
        self.symbolic = rng.random() < 0.25
        self.inputs, self.values, self.stages = [], [], 0
        self.input(self.shape())
        for _ in range(rng.choice((1, 2, 2, 3, 3, 4, 5))):
            source = self.values[-1] if rng.random() < 0.8 else rng.choice(self.values)
            kind = rng.choice(KINDS) if source.sizes else RandomProgram.broadcast
            (kind if source.array.size <= LARGEST else RandomProgram.reduction)(self, source)
        computed = [
            x for x in self.values[:-1] if x not in self.inputs and x.tensor.op.input_tensors
        ]
        self.outputs = [*(x for x in computed if rng.random() < 0.12), self.values[-1]]
        self.args = [value.tensor for value in (*self.inputs, *self.outputs)]

    def size(self, most=9):
        number = self.rng.choice((1, 2, 3, 4, 5, 7, 8, most, most, self.rng.randint(1, 2 * most)))
        is_symbol = self.symbolic and self.rng.random() < 0.6
        return Size(number, te.var(f"n{number}") if is_symbol else number)

    def shape(self):
        rank = self.rng.choice((1, 2, 2, 2, 3))
        return tuple(self.size((33, 11, 4)[rank - 1]) for _ in range(rank))

    def input(self, sizes, limit=None):
        """With a `limit`, it holds indices below that."""
        shape, dtype = [size.number for size in sizes], "int32" if limit else self.dtype
        rng = np.random.default_rng(self.rng.getrandbits(32))
        array = np.asarray(rng.integers(*((0, limit) if limit else (-3, 4)), shape).astype(dtype))
        symbols, name = [size.symbol for size in sizes], f"X{len(self.inputs)}"
        if self.values and all(isinstance(n, int) for n in symbols) and self.rng.random() < 0.15:
            return Value(te.constant(array, name="W"), array, sizes)
        self.inputs.append(Value(te.placeholder(symbols, dtype, name=name), array, sizes))
        self.values += [] if limit else self.inputs[-1:]
        return self.inputs[-1]

    def like(self, sizes):
        """An earlier value of this shape, or a new input."""
        alike = [x for x in self.values if x.sizes == tuple(sizes)]
        return (
            self.rng.choice(alike)
            if alike and self.rng.random() < 0.6
            else self.input(tuple(sizes))
        )

    def define(self, sizes, body):
        self.stages += 1
        shape = [size.symbol for size in sizes]
        made = te.compute(shape, lambda *i: body(Symbols(self.dtype), *i), name=f"S{self.stages}")
        return made if isinstance(made, tuple) else (made,)

    def stage(self, sizes, body):
        tensors, shape = self.define(sizes, body), [size.number for size in sizes]
        results = np.empty((*shape, len(tensors)), self.dtype)
        for point in np.ndindex(*shape):
            results[point] = body(Numbers(self.dtype), *point)
        values = [Value(x, results[..., n].copy(), tuple(sizes)) for n, x in enumerate(tensors)]
        self.rng.shuffle(values)
        self.values += values

    def along(self, x, size, body):
        """A stage in which one dimension of `x` gets a new size, or none if `size` gives none."""
        d = self.rng.randrange(len(x.sizes))
        new = size(x.sizes[d])

        def element(m, *i):
            after = i[d + (new is not None) :]
            own = i[d] if new is not None or d < len(i) else 1
            return body(m, lambda k: m.read(x, *i[:d], k, *after), own, m.size(x.sizes[d]))

        self.stage([*x.sizes[:d], *([new] if new else []), *x.sizes[d + 1 :]], element)

    def operator(self):
        how = self.rng.choice((operator.add, operator.sub, operator.mul, "min", "max"))
        return lambda m, a, b: getattr(m, how)(a, b) if isinstance(how, str) else how(a, b)

    def elementwise(self, x):
        y, how, is_pair = self.like(x.sizes), self.operator(), self.rng.random() < 0.15

        def body(m, *i):
            a, b = m.read(x, *i), m.read(y, *i)
            chosen = m.where(a < b, lambda: b + m.cast(i[0]), lambda: a)
            return (how(m, a, b), chosen) if is_pair else how(m, a, b)

        self.stage(x.sizes, body)

    def broadcast(self, x):
        extra, how = self.size(4), self.operator()
        y, d = self.input((extra,)), self.rng.randint(0, len(x.sizes))
        sizes = [*x.sizes[:d], extra, *x.sizes[d:]]
        self.stage(sizes, lambda m, *i: how(m, m.read(x, *i[:d], *i[d + 1 :]), m.read(y, i[d])))

    def transpose(self, x):
        order = self.rng.sample(range(len(x.sizes)), len(x.sizes))
        sizes = [x.sizes[d] for d in order]
        self.stage(sizes, lambda m, *i: m.read(x, *(i[order.index(d)] for d in range(len(i)))))

    def flatten(self, x):
        if len(x.sizes) < 2:
            return self.broadcast(x)
        *outer, rows, columns = x.sizes
        sizes = [*outer, rows.combined(columns, operator.mul)]
        return self.stage(
            sizes,
            lambda m, *i: m.read(x, *i[:-1], i[-1] // m.size(columns), i[-1] % m.size(columns)),
        )

    def remap(self, x):
        a, b, c = self.rng.randint(-3, 3), self.rng.randint(-5, 5), self.rng.randint(2, 4)
        size, index = self.rng.choice(
            [
                (lambda n: n, lambda m, i, n: n - 1 - i),
                (lambda n: n, lambda m, i, n: (a * i + b) % n),
                (lambda n: n, lambda m, i, n: m.min(m.max((a * i + b) // c, 0), n - 1)),
                (lambda n: n.combined(2, operator.mul), lambda m, i, n: i // 2),
                (lambda n: n.combined(c, lambda n, c: (n + c - 1) // c), lambda m, i, n: i * c),
            ]
        )
        self.along(x, size, lambda m, at, i, n: at(index(m, i, n)))

    def stencil(self, x):
        shifts = [self.rng.randint(-2, 2) for _ in range(self.rng.randint(1, 3))]
        grown = self.rng.randint(0, 3)

        def body(m, at, i, n):
            taps = (padded(m, at, i + shift, n) for shift in shifts)
            return functools.reduce(operator.add, taps)

        self.along(x, lambda n: n.combined(grown, operator.add), body)

    def edged_stencil(self, x):
        """Neighbours that repeat, mirror or wrap at the edge, at one of three resolutions."""
        shifts = [self.rng.randint(-2, 2) for _ in range(self.rng.randint(1, 3))]
        edge, is_sum = self.rng.choice(EDGES), self.rng.random() < 0.2
        size, centre = self.rng.choice(
            [(lambda n: n, lambda i: i)] * 3
            + [(lambda n: n.combined(2, operator.mul), lambda i: i // 2)]
            + [(lambda n: n.combined(2, lambda n, c: (n + 1) // c), lambda i: i * 2)]
        )

        def body(m, at, i, n):
            if is_sum:
                return m.reduce("sum", [lambda: (-1, 2)], lambda k: at(edge(m, centre(i) + k, n)))
            taps = (at(edge(m, centre(i) + shift, n)) for shift in shifts)
            return functools.reduce(operator.add, taps)

        self.along(x, size, body)

    def masked(self, x):
        """A product under a mask: in the term, around the sum, or in a stage before."""
        *outer, depth = x.sizes
        rows, name, how = self.size(), self.reducer(), self.operator()
        form, fill = self.rng.randrange(4), self.rng.choice((0, 0, 0, 1, -3))
        a, b = self.rng.randint(-2, 2), self.rng.randint(1, 5)
        mask = self.rng.choice(
            [
                lambda i, k: k <= i + a,
                lambda i, k: k * 2 > i + a,
                lambda i, k: (k <= i + a) & (k > i - b),
                lambda i, k: abs(i - k) < b,
                lambda i, k: (k // b == i // b) & (k % 3 != 1),
                lambda i, k: (k <= i + a) | (k < b),
            ]
        )
        y = source = self.like((rows, depth))

        def hide(m, i, k):
            return m.where(mask(i, k), lambda: m.read(source, i, k), lambda: m.cast(fill))

        if form == 3:
            self.stage((rows, depth), hide)
            y = self.values[-1]

        def body(m, *i):
            def term(k):
                combine = operator.mul if name == "sum" and form == 3 else partial(how, m)
                return combine(m.read(y, i[-1], k), m.read(x, *i[:-1], k))

            total = partial(m.reduce, name, [lambda: (0, m.size(depth))], term)
            if form == 0:
                return m.where(mask(i[0], i[-1]), total, lambda: m.cast(fill))
            return total({1: partial(mask, i[-1]), 2: lambda _: mask(i[0], i[-1])}.get(form))

        self.stage([*outer, rows], body)

    def biased(self, x):
        """Scores from a product, with a mask that is added to them, and their row maxima."""
        if "float" not in self.dtype:
            return self.masked(x)
        rows, a, depth = self.size(), self.rng.randint(-2, 2), x.sizes[-1]
        keys, fill = self.like((rows, depth)), self.rng.choice((-np.inf, -1024, -2))

        def dot(m, *i):
            def term(k):
                return m.read(x, *i[:-1], k) * m.read(keys, i[-1], k)

            return m.reduce("sum", [lambda: (0, m.size(depth))], term)

        self.stage([*x.sizes[:-1], rows], dot)
        scores = self.values[-1]

        def top(m, *i):
            def term(k):
                bias = m.where(k <= i[-1] + a, lambda: m.cast(0), lambda: m.cast(fill))
                return m.element(scores, (*i[:-1], k)) + bias

            return m.reduce("max", [lambda: (0, m.size(rows))], term)

        if self.dtype not in ("float16", "bfloat16"):  # the sum with the mask would round
            self.stage([*x.sizes[:-1], rows], top)
        return None

    def siblings(self, x):
        """Two stages that read the same, and a third that picks between them by parity."""
        for how in (self.operator(), self.operator()):
            self.stage(x.sizes, lambda m, *i, how=how: how(m, m.read(x, *i), m.cast(2)))
        a, b = self.values[-2:]
        self.stage(
            x.sizes,
            lambda m, *i: m.where(i[-1] % 2 < 1, lambda: m.read(a, *i), lambda: m.read(b, *i)),
        )

    def concatenate(self, x):
        def body(m, at, i, n):
            return m.where(i < n, lambda: at(i), lambda: at(i - n) + m.cast(1))

        self.along(x, lambda n: n.combined(n, operator.add), body)

    def reducer(self):
        return self.rng.choice(("sum", "sum", "sum", "max", "min"))

    def reduction(self, x):
        name, has = self.reducer(), [self.rng.random() < 0.2 for _ in range(4)]

        def body(m, at, i, n):
            where = (lambda k: (k + i) % 3 != 0) if has[0] else None
            total = m.reduce(name, [lambda: (0, n)], at, where, m.cast(2) if has[1] else None)
            total = total + at(0) if has[2] else total
            return m.max(total, m.reduce("sum", [lambda: (0, n)], at)) if has[3] else total

        self.along(x, lambda n: None, body)

    def total(self, x):
        name = self.reducer()

        def body(m):
            ranges = [lambda *_, n=n: (0, m.size(n)) for n in x.sizes]
            return m.reduce(name, ranges, lambda *k: m.read(x, *k))

        self.stage((), body)

    def window(self, x):
        name, width, stride = self.reducer(), self.rng.randint(1, 4), self.rng.randint(1, 2)

        def body(m, at, i, n):
            ranges = [lambda: (-1, width - 1)]
            return m.reduce(name, ranges, lambda k: padded(m, at, i * stride + k, n))

        self.along(x, lambda n: n, body)

    def triangle(self, x):
        name, form, shift = self.reducer(), self.rng.randrange(4), self.rng.randrange(4)

        def body(m, at, i, n):
            if form == 3:
                ranges = [lambda: (0, m.min(n, 3))]
                return m.reduce(name, ranges, lambda k: m.reduce("max", [lambda: (k, n)], at))
            prefix = [lambda: (0, (i + 1, i, i // 3, i % 3)[shift])]
            ranges = (prefix, [lambda: (i + shift, n)], [*prefix, lambda k: (k, m.min(k + 2, n))])[
                form
            ]
            return m.reduce(name, ranges, lambda *k: at(k[-1]))

        self.along(x, lambda n: n, body)

    def segments(self, x):
        size = self.size()
        begins, ends = (self.input((size,), x.sizes[0].number + 1) for _ in range(2))

        def body(m, i, *rest):
            ranges = [lambda: (m.index(begins, i), m.index(ends, i))]
            return m.reduce("sum", ranges, lambda k: m.read(x, k, *rest))

        self.stage([size, *x.sizes[1:]], body)

    def contraction(self, x):
        *outer, depth = x.sizes
        columns, name, how = self.size(), self.reducer(), self.operator()
        y = self.like((depth, columns))

        def body(m, *i):
            def term(k):
                return how(m, m.read(x, *i[:-1], k), m.read(y, k, i[-1]))

            return m.reduce(name, [lambda: (0, m.size(depth))], term)

        self.stage([*outer, columns], body)

    def argmax(self, x):
        self.along(x, lambda n: None, lambda m, at, i, n: m.argmax(n, at))

    def gather(self, x):
        size = self.size()
        picks = self.input((size,), x.sizes[-1].number)
        self.stage([*x.sizes[:-1], size], lambda m, *i: m.read(x, *i[:-1], m.index(picks, i[-1])))

    def scatter(self, x):
        sizes, how = (
            (self.size(), *x.sizes[1:]),
            self.rng.choice((None, operator.add, operator.sub)),
        )
        picks, updates = self.input(sizes[:1], x.sizes[0].number), self.like(sizes)
        tensor = te.scatter(
            x.tensor,
            [size.symbol for size in sizes],
            lambda i, *rest: (
                (picks.tensor[i], *rest),
                Symbols(self.dtype).read(updates, i, *rest),
            ),
            how,
        )
        array = x.array.copy()
        for i, *rest in np.ndindex(updates.array.shape):
            at, new = (picks.array[i], *rest), Numbers(self.dtype).read(updates, i, *rest)
            array[at] = how(array[at], new) if how else new
        self.values.append(Value(tensor, array, x.sizes))

    def scan(self, x):
        """Each row mixes the row before it, through a stage in between, with a row of `x`."""
        how, is_mixed = self.operator(), len(x.sizes) > 1 and self.rng.random() < 0.5
        state = Value(
            te.placeholder(x.tensor.shape, self.dtype, name="state"), x.array.copy(), x.sizes
        )
        between = Value(None, x.array.copy(), x.sizes)
        state.is_large = between.is_large = "float" in self.dtype

        def first(m, t, *i):
            return m.read(x, 0, *i)

        def mix(m, t, *i):
            if not is_mixed:
                return m.read(state, t - 1, *i) + m.cast(1)
            ranges = [lambda: (0, m.size(x.sizes[-1]))]
            return m.reduce("sum", ranges, lambda k: m.read(state, t - 1, *i[:-1], k))

        def step(m, *i):
            return how(m, m.read(between, *i), m.read(x, *i))

        (init,) = self.define([Size(1, 1), *x.sizes[1:]], first)
        (between.tensor,) = self.define(x.sizes, mix)
        tensor = te.scan(init, *self.define(x.sizes, step), state.tensor)
        for t in range(len(x.array)):
            for target, body in ((between, mix), (state, step)) if t else ((state, first),):
                for i in np.ndindex(x.array.shape[1:]):
                    target.array[(t, *i)] = body(Numbers(self.dtype), t, *i)
        self.values.append(Value(tensor, state.array, x.sizes))
        if self.rng.random() < 0.4:  # then only the last rows need be kept
            back, steps = self.rng.randint(1, 2), self.values[-1]
            self.stage(
                x.sizes[1:], lambda m, *i: m.read(steps, m.max(m.size(x.sizes[0]) - back, 0), *i)
            )

    def history(self, x):
        """Each row reduces over the rows before it, as in a triangular solve."""
        how, name, lag = self.operator(), self.reducer(), self.rng.choice((0, 0, 1, 3))
        begin, is_masked = self.rng.choice((0, 0, 1)), self.rng.random() < 0.3
        weights = self.like((x.sizes[0], x.sizes[0]))
        state = Value(te.placeholder(x.tensor.shape, self.dtype, name="state"), x.array.copy(), ())
        state.is_large = "float" in self.dtype

        def step(m, t, *i):
            def term(k):
                return m.read(weights, t, k) * m.read(state, k, *i)

            end, where = (
                (m.size(x.sizes[0]), lambda k: k < t - lag) if is_masked else (t - lag, None)
            )
            total = m.reduce(name, [lambda: (begin, end)], term, where, m.cast(1))
            return how(m, total, m.read(x, t, *i))

        if self.dtype in ("float16", "bfloat16"):  # their terms round
            return self.scan(x)
        (init,) = self.define([Size(1, 1), *x.sizes[1:]], lambda m, t, *i: m.read(x, 0, *i))
        tensor = te.scan(init, *self.define(x.sizes, step), state.tensor)
        for t, *i in np.ndindex(x.array.shape):
            here = Numbers(self.dtype)
            state.array[(t, *i)] = step(here, t, *i) if t else here.read(x, 0, *i)
        return self.values.append(Value(tensor, state.array, x.sizes))

    def running(self, x):
        """A running sum or maximum of the first column, or of each."""
        name, kept = self.rng.choice(("sum", "sum", "max")), self.rng.randint(1, len(x.sizes))
        sizes, column = x.sizes[:kept], [0] * (len(x.sizes) - kept)
        if self.dtype in ("float16", "bfloat16"):  # their steps round
            return self.scan(x)
        state = te.placeholder(x.tensor.shape[:kept], self.dtype, name="state")
        (init,) = self.define([Size(1, 1), *sizes[1:]], lambda m, t, *i: m.read(x, 0, *i, *column))
        (step,) = self.define(
            sizes,
            lambda m, t, *i: getattr(te, name)(state(t - 1, *i), m.read(x, t, *i, *column)),
        )
        shape = x.array.shape[:kept]
        terms = [Numbers(self.dtype).read(x, *i, *column) for i in np.ndindex(shape)]
        terms = np.reshape(terms, shape)
        totals = (np.add if name == "sum" else np.maximum).accumulate(terms, dtype=self.dtype)
        return self.values.append(Value(te.scan(init, step, state), totals, sizes))


def clamped(m, i, n):
    return m.min(m.max(i, 0), n - 1)


def mirrored(m, i, n):
    return clamped(m, m.min(abs(i), 2 * n - 2 - abs(i)), n)


EDGES = [clamped, clamped, mirrored, lambda m, i, n: i % n]


def padded(m, at, i, n):
    return m.where((i >= 0) & (i < n), lambda: at(i), lambda: m.cast(0))


KINDS = [
    getattr(RandomProgram, name)
    for name in """
        elementwise elementwise broadcast transpose flatten remap remap stencil stencil concatenate
        reduction reduction total window triangle segments contraction contraction argmax gather
        scatter scan edged_stencil edged_stencil edged_stencil edged_stencil masked masked running
        history biased siblings
    """.split()  # noqa: SIM905
]
