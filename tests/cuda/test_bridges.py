import numpy as np
import torch

from loopwright.bridges.onnx import Backend
from tests.bridges.onnx_support import assert_as_onnx_runtime, parsed, random


def test_the_onnx_backend_runs_on_its_cuda_device():
    model = parsed(
        "m (float[5, 7] x, float[7, 9] w) => (float[5, 9] y) { p = MatMul(x, w) y = Softmax(p) }"
    )
    prepared = Backend.prepare(model, "CUDA")
    assert_as_onnx_runtime(prepared.run, model, {"x": random(5, 7), "w": random(7, 9)})


def test_torch_compile_runs_a_module_on_the_gpu():
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.GELU()), torch.randn(5, 7)
    with torch.no_grad():
        compiled = torch.compile(model, backend="loopwright", options={"target": "cuda"})
        np.testing.assert_allclose(compiled(x), model(x), 1e-5, 1e-6)
