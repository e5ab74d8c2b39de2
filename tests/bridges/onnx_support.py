"""Small ONNX models, written in ONNX's text format or as one node."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

DOMAINS = {x.name: x.domain for x in onnx.defs.get_all_schemas()}


def opsets(operator, opset):
    own = [helper.make_opsetid(domain, 1)] if (domain := DOMAINS.get(operator)) else []
    return [helper.make_opsetid("", opset), *own]


def parsed(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>{text}')


def one_node(operator, inputs, opset, outputs=1, **attributes):
    """The first input is fed, as `x0`. The others are initializers, or None to leave one out."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    results = [f"y{n}" for n in range(outputs)]
    element = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=DOMAINS.get(operator), **attributes)],
        "one",
        [helper.make_tensor_value_info("x0", element, inputs[0].shape)],
        [onnx.ValueInfoProto(name=name) for name in results],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names[1:], inputs[1:], strict=True)
            if name
        ],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=opsets(operator, opset))


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def session(model):
    """ONNX Runtime with its optimisations off, so that it runs each operator as it is written."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)


def assert_as_onnx_runtime(run, model, inputs):
    expected = session(model).run(None, inputs)
    for got, want in zip(run(inputs), expected, strict=True):
        for a, b in zip(got, want, strict=True) if isinstance(want, list) else [(got, want)]:
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)
