import numpy as np
import pytest
import torch

import loopwright as lw
from loopwright.bridges.onnx import Backend
from loopwright.bridges.torch import backend
from loopwright.graph import Graph
from tests.bridges.onnx_support import assert_as_onnx_runtime, parsed, random


def test_the_onnx_backend_runs_on_its_cuda_device():
    model = parsed(
        "m (float[5, 7] x, float[7, 9] w) => (float[5, 9] y) { p = MatMul(x, w) y = Softmax(p) }"
    )
    prepared = Backend.prepare(model, "CUDA")
    assert_as_onnx_runtime(prepared.run, model, {"x": random(5, 7), "w": random(7, 9)})


def on_the_gpu(executable):
    """Returns a function that gives `executable` arrays on the GPU, and expects them back."""

    def run(inputs):
        results = executable.run({k: lw.nd.array(x, lw.cuda()) for k, x in inputs.items()})
        assert {x.device for x in results} == {lw.cuda()}
        return [x.numpy() for x in results]

    return run


def test_an_onnx_model_compiles_once_for_all_sizes(monkeypatch):
    model = parsed("""m (float[b, n, 4] x) => (float[b, n, 4] y) {
        t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x) }""")
    run = on_the_gpu(lw.from_onnx(model).compile("cuda"))
    monkeypatch.delattr(Graph, "compile")
    for shape in ((2, 5), (1, 1), (3, 37), (2, 5)):
        assert_as_onnx_runtime(run, model, {"x": random(*shape, 4)})


def test_sizes_that_break_an_assumption_get_a_variant_on_the_gpu():
    model = parsed("m (float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }")
    run = on_the_gpu(lw.from_onnx(model).compile("cuda"))
    for n, m in ((3, 3), (3, 1)):
        assert_as_onnx_runtime(run, model, {"a": random(n), "b": random(m)})
    with pytest.raises(lw.LoopwrightError, match=r"the input b must be float32\[m\], got float64"):
        run({"a": random(3), "b": np.ones(3)})


def test_a_model_that_ends_in_numpy_takes_arrays_on_the_gpu():
    model = parsed("""m (float[2, 3] x, int64[1] a) => (float[k] y) {
        e = Exp(x)  y = ReduceSum<keepdims = 0>(e, a) }""")
    graph = lw.from_onnx(model)
    assert graph.obstacle
    inputs = {"x": random(2, 3), "a": np.int64([1])}
    assert_as_onnx_runtime(on_the_gpu(graph.compile("cuda")), model, inputs)


def test_torch_compile_runs_a_module_on_the_gpu():
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.GELU()), torch.randn(5, 7)
    with torch.no_grad():
        compiled = torch.compile(model, backend=backend, options={"target": "cuda"})
        np.testing.assert_allclose(compiled(x), model(x), 1e-5, 1e-6)
