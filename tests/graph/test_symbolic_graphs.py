"""A graph with symbolic sizes gives what the same graph gives when it is built at fixed shapes."""

import functools
import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import numpy as lnp
from loopwright.graph.ir.node import is_symbolic
from loopwright.ir.sizes import Size, Symbol, size_of, substitute
from tests.graph.support import assert_close, assert_parses_back, normal
from tests.graph.test_random_graphs import EXAMPLES, Maker

SYMBOLS = [Symbol(name) for name in "abc"]


class Recorder:
    """Stands in for the `graph` module, and notes the call that made each node."""

    def __init__(self):
        self.calls = {}

    def __getattr__(self, name):
        def function(*args, **options):
            if isinstance(made := getattr(G, name)(*args, **options), G.Node):
                self.calls.setdefault(made, (getattr(G, name), args, options))
            return made

        return vars(self).setdefault(name, function)


class SymbolicMaker(Maker):
    def __init__(self, seed):
        super().__init__(seed)
        self.G = Recorder()

    def shape(self):
        return [
            self.rng.choice([n, *map(size_of, SYMBOLS)][: self.rng.choice([1, 4, 4])])
            for n in super().shape()
        ]

    def count(self, x):
        return substitute(x.size, dict.fromkeys(SYMBOLS, 4))

    def input(self, shape):
        self.inputs.append(G.input(f"x{len(self.inputs)}", shape, "float64"))
        return self.inputs[-1]

    def array(self, shape):
        return self.input(shape) if is_symbolic(tuple(shape)) else super().array(shape)

    def step_take(self, x):
        return self.G.take(x, self.numbers.integers(-1, 1, 2), self.axis(x))

    def step_conv(self, x):
        return None if is_symbolic(x.shape[1:2]) else super().step_conv(x)

    def cases(self, graph):
        """Yields inputs, and the outputs of the graph that the same calls build at their shapes."""
        for choices in ([2, 3, 4, 5], [1, 1, 2, 3], [0, 1, 2]):
            point = dict(zip(SYMBOLS, self.rng.choices(choices, k=3), strict=True))
            inputs = {
                x: G.input(name, substitute(x.shape, point), x.dtype)
                for name, x in graph.inputs.items()
            }
            try:
                fixed = G.Graph(list(inputs.values()), self.rebuilt(graph, inputs, point))
                arrays = [self.numbers.standard_normal(x.shape) for x in inputs.values()]
                wanted = fixed.evaluate(arrays)
            except lw.LoopwrightError:  # such as a window that is wider than its axis
                continue
            yield arrays, wanted

    def rebuilt(self, graph, inputs, point):
        @functools.cache
        def node(x):
            function, args, options = self.G.calls[x]
            return function(*map(fixed, args), **options)

        def fixed(x):
            if isinstance(x, G.Node):
                return inputs[x] if x in inputs else node(x)
            if isinstance(x, list | tuple):
                return type(x)(map(fixed, x))
            return substitute(x, point) if type(x) is Size else x

        return list(map(fixed, graph.outputs.values()))


def require_same(maker, graph, *runners):
    for (arrays, wanted), run in itertools.product(maker.cases(graph), runners):
        for got, expected in zip(run(arrays), wanted, strict=True):
            assert_close(got + 1, expected + 1, 1e-8)  # so that noise about zero has a scale


def test_symbolic_sizes_keep_the_values_before_and_after_the_passes():
    for seed in range(EXAMPLES // 2):
        graph = (maker := SymbolicMaker(seed)).graph()
        require_same(maker, graph, graph.evaluate, graph.optimized().evaluate)


def test_random_graphs_parse_back():
    for seed in range(EXAMPLES // 8):
        graph = (maker := SymbolicMaker(seed)).graph()
        parsed = map(assert_parses_back, (graph, graph.optimized(), graph.gradient()))
        require_same(maker, graph, *[x.evaluate for x in parsed][:2])


@pytest.mark.parametrize("seed", range(1, EXAMPLES // 60))
def test_native_code_gives_the_values_at_any_sizes(seed):
    graph = (maker := SymbolicMaker(seed)).graph()
    require_same(maker, graph, graph.compile().run)


def test_a_wrapped_graph_takes_any_sizes_and_has_a_gradient():
    x = G.input("x", ("n", 3))
    squares = lnp.wrap(G.Graph([x], G.concatenate([x * x, x])))
    for rows in (2, 0, 5):
        a = normal(rows, 3)
        assert_close(squares(a), np.concatenate([a * a, a]))
        assert_close(lw.grad(lambda a: squares(a).sum())(a), 2 * a + 1)
    with pytest.raises(lw.LoopwrightError, match=r"x must be float32\[n, 3\]"):
        squares(normal(2, 4))
