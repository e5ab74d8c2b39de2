"""Loads an ONNX file into each runtime.

A loader returns `run`, which maps a dict of arrays to the list of the model's outputs.
"""

import os
import sys
from importlib import import_module
from pathlib import Path

_MODULES = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "Loopwright": "loopwright"}


def preload(contender):
    """Imports a contender's library, so that this is no part of the time to compile."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO's converter reports each import over the network. The runtime works without it.
    sys.modules["openvino.tools.ovc"] = None
    if contender in _MODULES:
        import_module(_MODULES[contender])


def _onnx_runtime(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda inputs: session.run(None, inputs)


def _openvino(path, threads):
    import openvino

    options = {
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than it is given
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the processor has it
        "KV_CACHE_PRECISION": "f32",
    }
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True).to_tuple())


def _loopwright(path, threads):
    import loopwright as lw

    return lw.from_onnx(path).compile().run


def exported_bytes(run, folder):
    """The size of the library that Loopwright exports for the model behind its `run`."""
    run.__self__.export_library(library := Path(folder) / "libmodel.so", name="model")
    return library.stat().st_size


LOADERS = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino, "Loopwright": _loopwright}
