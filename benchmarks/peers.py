"""The libraries that Loopwright is measured against. Each writes into a given output if it can."""

import jax
import numpy as np
import onnx
import onnxruntime
import threadpoolctl
import torch


def versions():
    libraries = threadpoolctl.threadpool_info()
    blas = next(x for x in libraries if x["user_api"] == "blas" and "numpy" in x["filepath"])
    return [
        f"NumPy {np.__version__} ({blas['internal_api']}, {blas.get('architecture')} kernel)",
        f"PyTorch {torch.__version__}",
        f"ONNX Runtime {onnxruntime.__version__}",
        f"JAX {jax.__version__}",
    ]


def matmul(a, b, out, threads):
    """Maps each peer to a function that multiplies `a` by `b`, and returns the product."""
    torch.set_num_threads(threads)
    torch_a, torch_b, torch_out = map(torch.from_numpy, (a, b, out))
    jax_a, jax_b, jax_matmul = jax.device_put(a), jax.device_put(b), jax.jit(jax.numpy.matmul)
    return {
        "NumPy": lambda: np.matmul(a, b, out=out),
        "PyTorch": lambda: torch.matmul(torch_a, torch_b, out=torch_out),
        "ONNX Runtime": _onnx_runtime("MatMul", {"a": a, "b": b}, out, threads),
        "XLA": lambda: jax_matmul(jax_a, jax_b).block_until_ready(),
    }


def _onnx_runtime(operator, inputs, out, threads):
    def describe(name, array):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape)

    node = onnx.helper.make_node(operator, list(inputs), ["out"])
    described = [describe(name, array) for name, array in inputs.items()]
    graph = onnx.helper.make_graph([node], operator, described, [describe("out", out)])
    opsets = [onnx.helper.make_opsetid("", 20)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("out", "cpu", 0, np.float32, out.shape, out.ctypes.data)

    def call():
        session.run_with_iobinding(binding)
        return out

    return call
