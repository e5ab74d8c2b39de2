"""Random graphs give the same values before the passes, after them, and as native code."""

import os
import random

import numpy as np
import pytest

from loopwright import graph as G
from loopwright.graph.compile.fusion import fuse
from tests.graph.support import assert_close

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 200))


class Maker:
    G = G  # the functions that the steps call

    def __init__(self, seed, is_smooth=False):
        self.is_smooth = is_smooth  # then no kink can fall on a zero of padding
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.arrays, self.inputs, self.values = [], [], []

    def graph(self):
        self.values.append(self.input(self.shape()))
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.rng.randint(2, 14)):
            x = self.rng.choice(self.values[-2:] if self.rng.random() < 0.85 else self.values)
            if (y := self.attempt(self.rng.choice(steps), x)) is not None:
                self.values.append(y)
        return G.Graph(
            self.inputs,
            [self.values[-1], *self.rng.choices(self.values, k=2)][: self.rng.randint(1, 3)],
        )

    def attempt(self, step, x):
        return y if (y := step(x)) is not None and self.count(y) < 5000 and y.ndim < 6 else None

    def count(self, x):
        return x.size

    def shape(self):
        return [
            self.rng.choice([1, 2, 2, 3, 4, 6]) for _ in range(self.rng.choice([1, 2, 3, 4, 4]))
        ]

    def array(self, shape):
        return self.numbers.standard_normal(shape)

    def input(self, shape):
        self.arrays.append(self.array(shape))
        self.inputs.append(G.input(f"x{len(self.inputs)}", shape, "float64"))
        return self.inputs[-1]

    def operand(self, shape):
        alike = [x for x in self.values if x.shape == tuple(shape)]
        if alike and self.rng.random() < 0.6:
            return self.rng.choice(alike)
        return self.array(shape) if self.rng.random() < 0.7 else self.input(shape)

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def step_unary(self, x):
        return self.rng.choice(
            [
                self.G.tanh,
                self.G.sin if self.is_smooth else self.G.relu,
                self.G.negative,
                self.G.gelu,
            ]
        )(x)

    def step_binary(self, x):
        shape = [n if self.rng.random() < 0.7 else 1 for n in x.shape][
            self.rng.choice([0, 0, 1, 9]) :
        ]
        pair = [x, self.operand(shape)][:: self.rng.choice([1, 1, -1])]
        return self.rng.choice([self.G.add, self.G.subtract, self.G.multiply, self.G.maximum])(
            *pair
        )

    step_another_binary = step_binary

    def step_transpose(self, x):
        return self.G.transpose(x, self.rng.sample(range(x.ndim), x.ndim))

    def step_reshape(self, x):
        shape, rest = [], x.size
        for _ in range(self.rng.randint(0, 3)):
            shape.append(self.rng.choice([n for n in (1, 2, 3, 4, 6, *x.shape) if rest % n == 0]))
            rest //= shape[-1]
        return self.G.reshape(x, [*shape, rest][:: self.rng.choice([1, -1])])

    def step_slice(self, x):
        keys = [slice(None), slice(None, None, -1), slice(None, None, 2), slice(-2, None)]
        return self.G.strided_slice(x, tuple(self.rng.choice(keys) for _ in x.shape))

    def step_broadcast(self, x):
        shape = [2 if n == 1 else n for n in x.shape]
        return self.G.broadcast_to(x, [2] * self.rng.randint(0, 1) + shape)

    def step_pad(self, x):
        widths = [[self.rng.choice([0, 0, 1]) for _ in "ab"] for _ in x.shape]
        return self.G.pad(x, widths, self.rng.choice(["constant", "edge"]), self.rng.choice([0, 2]))

    def step_concatenate(self, x):
        return self.G.concatenate([x, self.operand(x.shape)], self.axis(x))

    def step_take(self, x):
        axis = self.axis(x)
        return self.G.take(x, self.numbers.integers(-x.shape[axis], x.shape[axis], 2), axis)

    def step_reduce(self, x):
        axes = self.rng.sample(range(x.ndim), self.rng.randint(1, min(x.ndim, 2)))
        keepdims = len(axes) == x.ndim or self.rng.random() < 0.5
        return self.rng.choice([self.G.sum, self.G.max, self.G.mean])(x, axes, keepdims)

    def step_rows(self, x):
        function, axis = (
            self.rng.choice([self.G.softmax, self.G.layer_norm, self.G.cumsum]),
            self.axis(x),
        )
        return function(x, axis=(axis,) if function is self.G.layer_norm else axis)

    def step_matmul(self, x):
        return self.G.matmul(x, self.operand((x.shape[-1], self.rng.choice([1, 3, x.shape[-1]]))))

    def step_attention(self, x):
        return self.G.attention(x, self.operand(x.shape), x) if x.ndim > 1 else None

    def step_conv(self, x):
        if x.ndim > 2:
            groups = self.rng.choice([g for g in (1, 1, 2, x.shape[1]) if x.shape[1] % g == 0])
            kernel = [self.rng.choice([1, 2, 3]) for _ in x.shape[2:]]
            w = self.operand((groups * self.rng.choice([1, 2]), x.shape[1] // groups, *kernel))
            return self.G.conv(x, w, None, self.rng.choice([1, 2]), 1, groups=groups)

    def step_pool(self, x):
        return (
            self.rng.choice([self.G.max_pool, self.G.avg_pool])(x, 2, padding=1)
            if x.ndim > 2
            else None
        )


def require_same(results, maker, graph):
    for got, wanted in zip(results, graph.evaluate(maker.arrays), strict=True):
        assert_close(got + 1, wanted + 1, 1e-8)  # so that noise about zero has a scale


@pytest.mark.parametrize("batch", range(5))
def test_the_passes_keep_the_values(batch):
    for seed in range(batch * EXAMPLES, (batch + 1) * EXAMPLES):
        graph = (maker := Maker(seed)).graph()
        require_same((optimized := graph.optimized()).evaluate(maker.arrays), maker, graph)
        assert all(group.nodes for group in fuse(optimized))


@pytest.mark.parametrize("seed", range(EXAMPLES // 10))
def test_native_code_gives_the_values(seed):
    graph = (maker := Maker(seed)).graph()
    require_same(graph.compile().run(maker.arrays), maker, graph)
