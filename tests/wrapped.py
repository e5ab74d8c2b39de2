"""tanh(A @ B), in each of the forms that `wrap` takes."""

import numpy as np

import loopwright as lw
from loopwright import graph as G
from loopwright import te

A, B = (np.random.default_rng(n).normal(size=shape) for n, shape in enumerate([(2, 3), (3, 4)]))


def product(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    total = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))
    return te.compute(total.shape, lambda i, j: te.tanh(total[i, j]))


def tensors(rows=2):
    a, b = te.placeholder((rows, 3), "float64", "A"), te.placeholder((3, 4), "float64", "B")
    return [a, b, product(a, b)]


def graph():
    a, b = G.input("a", A.shape, A.dtype), G.input("b", B.shape, B.dtype)
    return G.Graph([a, b], G.tanh(a @ b))


def built():
    a, b, c = tensors()
    return lw.build(te.create_schedule(c.op), [c, a, b])


SOURCES = {
    "graph": graph,
    "executable": lambda: graph().compile(),
    "tensors": tensors,
    "function": lambda: product,
    "compiled": lambda: lw.compile(tensors()),
    "built": built,
    "symbolic": lambda: lw.compile(tensors(te.var("rows"))),
}
