import numpy as np
import pytest
import torch

import loopwright as lw
from loopwright import graph as G
from loopwright import te
from loopwright.bridges.torch import wrap
from loopwright.graph.runtime.executable import Executable
from tests.graph.support import graph_of
from tests.wrapped import SOURCES, A, B


@pytest.fixture(autouse=True)
def shared_cache(private_cache, tmp_path_factory, monkeypatch):
    """The sources all have the same derivatives."""
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "wrapped"))


def leaves():
    return tuple(torch.tensor(x, requires_grad=True) for x in (A, B))


@pytest.mark.parametrize("source", SOURCES)
def test_each_source_passes_gradcheck(source):
    f, (a, b) = wrap(SOURCES[source]()), leaves()
    torch.testing.assert_close(f(a, b), torch.tanh(a @ b))
    assert torch.autograd.gradcheck(f, (a, b))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("source", ["graph", "tensors"])
def test_double_backward_and_forward_mode(source):
    f = wrap(SOURCES[source]())
    assert torch.autograd.gradgradcheck(f, leaves())
    assert torch.autograd.gradcheck(f, leaves(), check_forward_ad=True)


def test_tensors_go_in_and_out_with_no_copy(monkeypatch):
    seen, run = [], Executable.run

    def watched(self, arrays):
        results = run(self, arrays)
        seen.extend(x.ctypes.data for x in (*arrays, *results))
        return results

    monkeypatch.setattr(Executable, "run", watched)
    a, b = leaves()
    c = wrap(SOURCES["graph"]())(a, b)
    assert seen == [x.data_ptr() for x in (a, b, c)]


def test_strides_bfloat16_and_integer_outputs():
    x = torch.arange(6.0).reshape(2, 3).bfloat16().requires_grad_()
    f = wrap(lambda x: [te.compute(x.shape, lambda *i, g=g: g(x(*i))) for g in (square, above)])
    y, flags = f(x.T)
    y.sum().backward()
    assert torch.equal(flags, x.T > 2)
    assert torch.equal(x.grad, 2 * x)


def square(x):
    return x * x


def above(x):
    return x > 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wrap(SOURCES["graph"]())(A, B), "expected a tensor"),
        (lambda: wrap(SOURCES["graph"]())(*(x.to("meta") for x in leaves())), "on the CPU"),
        (lambda: wrap(graph_of(G.collectives.all_reduce, np.ones(2))), "communicates"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        call()
