"""Int8 products and `torch.autocast` under `torch.compile`, against eager PyTorch."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from loopwright.graph import Graph  # noqa: E402
from tests.bridges.torch.test_backend import Block  # noqa: E402
from tests.bridges.torch_differential.interpreting import in_numpy  # noqa: E402
from tests.bridges.torch_support import afresh, assert_compiled_whole, compiled  # noqa: E402, F401


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


class Quantised(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weights, self.scales = nn.Buffer(int8(12, 64)), nn.Buffer(torch.rand(12).to(dtype))

    def forward(self, whole, x):
        sums = torch._int_mm(whole, self.weights.t())
        return sums, torch._weight_int8pack_mm(x, self.weights, self.scales)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"dynamic": True}), (torch.bfloat16, {"freeze": True})],
)
@torch.no_grad()
def test_int8_products_agree_with_eager_and_get_narrow_weights(monkeypatch, dtype, options):
    graphs, compile_graph = [], Graph.compile
    monkeypatch.setattr(
        Graph, "compile", lambda x, *a, **k: graphs.append(x) or compile_graph(x, *a, **k)
    )
    model, whole, x = Quantised(dtype), int8(5, 64), torch.randn(5, 64).to(dtype)
    whole[0] = model.weights[0] = -128  # two such products overflow 16 bits
    (sums, scaled), (exact, wanted) = compiled(model, **options)(whole, x), model(whole, x)
    assert_close(sums, exact, rtol=0, atol=0)
    assert_close(scaled, wanted, rtol=2 * torch.finfo(dtype).eps, atol=1e-3)
    assert_compiled_whole(1)
    weights = [x for x in graphs[0].nodes if not x.operands and x.shape == (12, 64)]
    assert [x.dtype for x in weights] == [np.int8]


def autocast():
    return torch.autocast("cpu", dtype=torch.bfloat16)


def assert_near(got, wanted):
    """Eager rounds after each operator, and in another order, so elements differ by some ULP."""
    assert got.dtype == wanted.dtype
    assert (got.float() - wanted.float()).norm() < 0.03 * wanted.float().norm()


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 4, 1)
    return nn.Sequential(*layers, nn.GroupNorm(2, 4)), torch.randn(2, 3, 6, 6)


def attention():
    return Block(), torch.randint(5, (2, 6))


@pytest.mark.parametrize("make", [convolutional, attention])
def test_training_under_autocast_compiles_whole(make):
    def step(model, forward):
        with autocast():
            y = forward(x)
        gradients = torch.autograd.grad(y.float().sin().sum(), list(model.parameters()))
        return y, torch.cat([g.flatten() for g in gradients])

    eager, x = make()
    ours = copy.deepcopy(eager)
    with in_numpy():
        results = step(ours, compiled(ours))
    for got, wanted in zip(results, step(eager, eager), strict=True):
        assert_near(got, wanted)
    assert_compiled_whole(2)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_inference_under_autocast_runs_natively(freeze):
    model, x = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Linear(6, 5)), torch.randn(2, 3, 8)
    with autocast():
        assert_near(compiled(model, freeze=freeze)(x), model(x))
    assert_compiled_whole(1)


@pytest.mark.parametrize(("outside", "inside"), [(autocast, nullcontext), (nullcontext, autocast)])
@torch.no_grad()
def test_the_fused_encoder_layer_is_autocast_as_in_eager(outside, inside):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 6, 8)

    def encode(x):
        with inside():
            return layer(x)

    with in_numpy(), outside():
        assert_near(compiled(encode)(x), encode(x))
    assert_compiled_whole(1)
