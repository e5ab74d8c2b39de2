"""The suite's products and convolutions as uint8 x int8 -> int32, each a one-node ONNX model.

Inputs and constant weights cover their whole range. Loopwright must equal NumPy's integers. A peer
that does not, as when it saturates sums of two products to 16 bits, is marked and still raced.
"""

import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.serving import runtimes
from benchmarks.tables import MOST_RATIO, capped_mean, failure
from benchmarks.timing import median_seconds

_OURS = "Loopwright"
_PEERS = [name for name in runtimes.LOADERS if name != _OURS]
_FLOAT_NODE = re.compile(r"out = (MatMul|Conv)\b")
COLUMNS = [
    "workload",
    *(column for name in _PEERS for column in (f"{name} µs", "exact")),
    f"{_OURS} µs",
    "fastest peer over ours",
    "compile s",
]


def rows(workloads, rounds, threads):
    """A line for each product and convolution among `workloads`, and then the mean."""
    ratios = []
    for workload in (x for x in workloads if _FLOAT_NODE.match(x.onnx or "")):
        times, remarks, compile_seconds = _race(workload, rounds, threads)
        shown = {name: f"{seconds * 1e6:,.0f}" for name, seconds in times.items()}
        ours = times.pop(_OURS)
        if times:
            ratios.append(min(times.values()) / ours)
        yield [
            workload.name,
            *(cell for name in _PEERS for cell in (shown.get(name, ""), remarks[name])),
            shown[_OURS],
            f"{ratios[-1]:.2f}" if times else "",
            f"{compile_seconds:.1f}",
        ]
    if ratios:
        blanks = [""] * (len(COLUMNS) - 3)
        yield [
            f"**geometric mean**, no row above {MOST_RATIO}",
            *blanks,
            f"**{capped_mean(ratios):.2f}**",
            "",
        ]


def _race(workload, rounds, threads):
    """Each contender's median time, whether it was exact or why it failed, and our compile time."""
    model, x, expected = _problem(workload)
    calls, remarks, loading = {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "model.onnx").write_bytes(model.SerializeToString())
        for name, load in runtimes.LOADERS.items():
            runtimes.preload(name)
            began = time.perf_counter()
            try:
                call = partial(load(path, threads), {"a": x})
                (got,) = call()
            except Exception as error:  # such as a pair of types that a peer has no kernel for
                if name == _OURS:
                    raise
                print(f"{name} failed on {workload.name}: {error}", file=sys.stderr)
                remarks[name] = failure(error)
                continue
            loading[name] = time.perf_counter() - began
            if name == _OURS:
                np.testing.assert_array_equal(got, expected, workload.name, strict=True)
            calls[name], remarks[name] = call, "yes" if np.array_equal(got, expected) else "no"
    return median_seconds(calls, rounds), remarks, loading[_OURS]


def _problem(workload):
    """The integer model of a float workload, its input, and the right answer."""
    import onnx

    shape, weight_shape = (*workload.inputs, *workload.constants)
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, shape, np.uint8)
    w = rng.integers(-128, 128, weight_shape, np.int8)
    node = onnx.parser.parse_node(_FLOAT_NODE.sub(r"\g<0>Integer", workload.onnx))
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    compute = _convolution if node.op_type == "ConvInteger" else _product
    expected = compute(x.astype(np.int32), w.astype(np.int32), **attributes)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        f"integer (uint8{list(shape)} a) => (int32{list(expected.shape)} out) {{}}"
    )
    model.graph.node.append(node)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "b"))
    return model, x, expected


def _product(x, w):
    return np.einsum("...ik,...kj->...ij", x, w)  # for integers, it is faster than `@`


def _convolution(x, w, strides, pads, group):
    padded = np.pad(x, [(0, 0), (0, 0), pads[0::2], pads[1::2]])
    windows = sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, :: strides[0], :: strides[1]]
    windows = windows.reshape(len(x), group, -1, *windows.shape[2:])
    sums = np.einsum("ngcyxij,gfcij->ngfyx", windows, w.reshape(group, -1, *w.shape[1:]))
    return sums.reshape(len(x), -1, *sums.shape[3:])
