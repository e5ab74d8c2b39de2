"""Reductions whose parts leave the range or the precision of float32, though the whole does not."""

import numpy as np
import pytest
import torch

import loopwright as lw
from loopwright import graph as G
from tests.graph.support import graph_of


@pytest.mark.parametrize("x", [[0] + [2] * 299, [1e-30, 1e30, 1e30, 1e-30]], ids=["zero", "wide"])
@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_products(name, x):
    x = np.float32(x)
    graph = graph_of(getattr(G, name), x)
    for (got,) in graph.compile().run([x]), graph.evaluate([x]):
        np.testing.assert_allclose(got, getattr(np, name)(x), 1e-6)


def test_the_gradient_of_a_bias_over_many_rows():
    x = np.zeros((10**6, 2), "f4")
    np.testing.assert_allclose(lw.grad(lambda b: (b + x).mean())(x[0]), 0.5, 1e-6)


@pytest.mark.parametrize("x", [[1e20, -1e20, 0, 0], [1e-25, -1e-25, 0, 0], [1e8, 1, -1e8, 1]])
def test_pytorchs_statistics(x):
    def f(x):
        return x.std(), (x / 10).var(), *torch.std_mean(x.abs()), x.cumsum(0)

    torch.compiler.reset()
    x = torch.tensor(x)
    torch.testing.assert_close(torch.compile(f, backend="loopwright")(x), f(x), rtol=1e-6, atol=0)
