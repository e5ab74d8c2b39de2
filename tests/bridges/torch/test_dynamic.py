"""`torch.compile` with dynamic shapes compiles once. Most graphs run in NumPy, to save time."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from loopwright.graph import Graph
from loopwright.graph.compile.planning import ExecutionPlan
from loopwright.target import Target
from tests.bridges import torch_support
from tests.bridges.torch_differential.interpreting import in_numpy
from tests.bridges.torch_support import LOOSE, afresh, assert_compiled_whole  # noqa: F401

compiled = partial(torch_support.compiled, dynamic=True)


def test_native_code_takes_sizes_and_numbers_that_change():
    def function(x, shift, scale):
        halves = x.view(x.shape[0] // 2, 2)
        return halves * scale / x.shape[0], halves.long() + shift, x.shape[0] + 1

    ours = compiled(function)
    for size, shift, scale in ((6, 3, 0.5), (4, -5, 1.5), (1 << 16, 2**40, -2.5)):
        assert_close(ours(x := torch.randn(size), shift, scale), function(x, shift, scale))
    assert_compiled_whole(1)


@in_numpy()
def test_attention_of_any_lengths_is_one_kernel():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True)

    ours = compiled(attend)
    with mock.patch.object(Graph, "compile", autospec=True, side_effect=Graph.compile) as spy:
        for queries, keys in ((5, 9), (40, 21)):
            q, k = torch.randn(1, 1, queries, 8), torch.randn(1, 1, keys, 8)
            assert_close(ours(q, k), attend(q, k), **LOOSE)
    (call,) = spy.call_args_list
    assert len(list(ExecutionPlan.of(call.args[0], Target("llvm")).tasks())) == 1


@in_numpy()
def test_a_second_size_compiles_for_all_the_rest():
    def function(x, scale):
        return (x[1:] * scale).square().mean()

    ours = compiled(function, dynamic=None)
    for size, scale in ((3, 0.5), (5, 1.5), (6, 2.5), (9, 3.5)):
        x = torch.randn(size, 2, requires_grad=True)
        assert_close(*(torch.autograd.grad(f(x, scale), x) for f in (ours, function)))
    assert_compiled_whole(4)


@in_numpy()
def test_strides_of_two_train_at_any_height_and_width():
    eager = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(3, 2, 1, 2))
    model = copy.deepcopy(eager)
    ours = compiled(model)
    for shape in ((3, 2, 19, 22), (4, 2, 32, 17)):
        x = torch.randn(shape)
        results = ours(x), eager(x)
        for y in results:
            y.square().sum().backward()
        assert_close(*results, **LOOSE)
        assert_close(*([w.grad for w in m.parameters()] for m in (model, eager)), **LOOSE)
    assert_compiled_whole(2)


@in_numpy()
def test_sizes_that_only_a_guard_makes_equal_can_meet():
    def skip(x):
        return x + F.interpolate(F.avg_pool1d(x, 2), scale_factor=2), x[..., :1] * x[..., ::64]

    ours = compiled(skip)
    for shape in ((2, 3, 8), (4, 5, 14)):
        assert_close(ours(x := torch.randn(shape)), skip(x))
    assert_compiled_whole(1)


@in_numpy()
def test_a_run_that_pytorch_redoes_gets_the_sizes_of_that_call():
    ours = compiled(lambda a, b: (a + a.shape[0]) // b)
    assert ours(torch.arange(2), torch.tensor([1, 2])).tolist() == [2, 1]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        ours(torch.arange(3), torch.arange(3))


@in_numpy()
@torch.no_grad()
def test_frozen_weights_serve_all_sizes():
    model = nn.Linear(4, 3)
    ours = compiled(model, freeze=True)
    for size in (2, 5, 7):
        assert_close(ours(x := torch.randn(size, 4)), model(x))
    assert_compiled_whole(1)
