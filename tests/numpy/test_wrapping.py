import pickle

import numpy
import pytest

import loopwright as lw
import loopwright.numpy as np
from loopwright import autotune, te
from loopwright import graph as G
from tests.wrapped import SOURCES, A, B, product, tensors


def close(got, wanted):
    numpy.testing.assert_allclose(numpy.asarray(got), wanted, rtol=1e-9, atol=1e-12)


@pytest.fixture(autouse=True)
def shared_cache(private_cache, tmp_path_factory, monkeypatch):
    """The sources all have the same derivatives."""
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "wrapped"))


@pytest.mark.parametrize("source", SOURCES)
def test_each_source_has_values_and_derivatives(source):
    f, y = np.wrap(SOURCES[source]()), numpy.tanh(A @ B)
    close(f(A, B), y)
    gradient = lw.grad(lambda a, b: np.sum(f(a, b)), [0, 1])
    compiled = lw.jit(gradient)
    for da, db in (gradient(A, B), compiled(A, B)):
        close(da, (1 - y * y) @ B.T)
        close(db, A.T @ (1 - y * y))
    assert all(x.kind.name != "HOST" for x in compiled.graphs[0].nodes)
    close(lw.jvp(lambda a: f(a, B), (A,), (A,))[1], (1 - y * y) * (A @ B))


@pytest.mark.parametrize("source", ["graph", "tensors"])
def test_second_derivatives(source):
    f, y = np.wrap(SOURCES[source]()), numpy.tanh(A @ B)
    slope = lw.grad(lambda s: np.sum(f(A * s, B)))
    close(lw.grad(slope)(1.0), numpy.sum(-2 * y * (1 - y * y) * (A @ B) ** 2))


def test_the_forward_pass_runs_the_module_itself(monkeypatch):
    module, calls = lw.compile({"other": tensors(5), "ours": tensors()})["ours"], []
    entry = module._entry
    monkeypatch.setattr(module, "_entry", lambda *args: calls.append(len(args)) or entry(*args))
    lw.grad(lambda a: np.sum(np.wrap(module)(a, B)))(A)
    assert calls.count(3) == 1


def test_a_tuned_module_remembers_its_tensors():
    result = autotune.tune(tensors(), trials=1, progress=False)
    close(np.wrap(result.build())(A, B), numpy.tanh(A @ B))


def test_symbolic_sizes_follow_each_call():
    n = te.var("n")
    X = te.placeholder((n,), "float64", "X")
    f = np.wrap([X, te.compute((n - 1,), lambda i: X[i + 1] * X[i])])
    for x in (numpy.arange(3.0), numpy.arange(5.0)):
        close(f(x), x[1:] * x[:-1])
        close(lw.grad(lambda x: np.sum(f(x)))(x), numpy.convolve(x, [1, 0, 1], "same"))


def test_named_inputs_and_several_outputs():
    x, i = G.input("x", (3,), "float64"), G.input("i", (2,), "int64")
    f = np.wrap(G.Graph([x, i], [G.take(x * x, i, 0), G.argmax(x, 0)]))
    values, places = numpy.array([1.0, 3, 2]), numpy.array([2, 2])
    picked, best = f(i=places, x=values)
    assert (list(picked), best) == ([4, 4], 1)
    close(lw.grad(lambda x: np.sum(f(x, places)[0]))(values), [0, 0, 8])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: np.wrap(3), "wrap takes a graph"),
        (lambda: np.wrap(tensors()[:2]), "needs an output"),
        (lambda: np.wrap(tensors())(A), r"takes its inputs \(A, B\)"),
        (lambda: np.wrap(tensors())(A, A), r"takes float64\[2, 3\], float64\[3, 4\]"),
        (lambda: np.wrap(tensors())(A, "text"), "takes arrays"),
        (lambda: np.wrap(product)(a=A, b=B), "by position"),
        (lambda: np.wrap(SOURCES["graph"]())(A, A), r"b must be float64\[3, 4\]"),
        (lambda: np.wrap(pickle.loads(pickle.dumps(lw.compile(tensors())))), "only its code"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        call()
