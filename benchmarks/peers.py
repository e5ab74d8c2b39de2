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


def expected(workload, arrays, shape):
    """The answer in float64, by PyTorch."""
    wide = (torch.from_numpy(array).double() for array in arrays)
    return workload.torch(*wide, torch.empty(shape, dtype=torch.float64)).numpy()


def contenders(workload, inputs, weights, out, threads):
    """Maps each peer to a function that runs the workload, and returns its result."""
    torch.set_num_threads(threads)
    tensors = [torch.from_numpy(array) for array in (*inputs, *weights, out)]
    on_device = [jax.device_put(array) for array in inputs]
    jitted = jax.jit(lambda *given: workload.jax(*given, *weights))
    found = {
        "PyTorch": lambda: workload.torch(*tensors),
        "XLA": lambda: jitted(*on_device).block_until_ready(),
    }
    if workload.numpy:
        found["NumPy"] = lambda: workload.numpy(*inputs, *weights, out)
    if workload.onnx:
        found["ONNX Runtime"] = _onnx_runtime(workload.onnx, inputs, weights, out, threads)
    return found


def _onnx_runtime(nodes, inputs, weights, out, threads):
    def described(name, array):
        return f"float{list(array.shape) if array.shape else ''} {name}"

    names = "abcdef"
    params = ", ".join(map(described, names, inputs))
    head = '<ir_version: 10, opset_import: ["" : 23]>'
    model = onnx.parser.parse_model(f"{head} g ({params}) => ({described('out', out)}) {{{nodes}}}")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, names[len(inputs) :]))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for name, array in zip(names, inputs, strict=False):
        binding.bind_cpu_input(name, array)
    binding.bind_output("out", "cpu", 0, np.float32, out.shape, out.ctypes.data)

    def call():
        session.run_with_iobinding(binding)
        return out

    return call
