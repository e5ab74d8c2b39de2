"""The rows of the table: what each computes, in Loopwright and in PyTorch."""

import copy
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import loopwright as lw
from benchmarks.gpu import networks
from benchmarks.gpu.arrays import to_numpy
from loopwright import ops, te


class Problem(NamedTuple):
    """A row, compiled. `peer` and `exact` take `inputs`, and `exact` answers in float64."""

    ours: Any  # a module, which also takes its output, or the executable of a graph
    compile_seconds: float
    inputs: list[torch.Tensor]
    peer: Callable
    exact: Callable


@dataclass(frozen=True)
class Operator:
    """Each function takes the inputs, and then the weights, which are constants for Loopwright."""

    title: str
    dtype: str
    shapes: Sequence[tuple[int, ...]]
    ours: Callable
    peer: Callable
    weights: Sequence[tuple[int, ...]] = ()
    reference: Callable | None = None  # where `peer` in float64 would take too much memory
    draw: Callable = torch.randn
    tf32: bool = False  # whether cuDNN may round float32 operands to TF32, as by default

    prepare_seconds = 100

    def shrunk(self):
        """Extents that are equal stay so, and windows keep their size."""

        def shrink(shapes):
            return [tuple(n if n < 8 else n.bit_length() for n in shape) for shape in shapes]

        return replace(self, shapes=shrink(self.shapes), weights=shrink(self.weights))

    def problem(self, device, target, tuning):
        dtype = getattr(torch, self.dtype)
        inputs = [self.draw(x, device=device).to(dtype) for x in self.shapes]
        weights = [(torch.randn(x, device=device) / 16).to(dtype) for x in self.weights]
        tensors = [te.placeholder(x, self.dtype, f"X{n}") for n, x in enumerate(self.shapes)]
        constants = [te.constant(to_numpy(x), name=f"W{n}") for n, x in enumerate(weights)]
        args = [*tensors, self.ours(*tensors, *constants)]
        if tuning:
            lw.autotune.tune(args, target, tuning, progress=False)
        start = time.perf_counter()
        module = lw.compile(args, target)
        seconds, function = time.perf_counter() - start, self.peer

        def peer(*given):
            return function(*given, *weights)

        def exact(*given):
            return (self.reference or function)(*(x.double() for x in (*given, *weights)))

        return Problem(module, seconds, inputs, peer, exact)


@dataclass(frozen=True)
class Model:
    """`make` gives a `torch.nn.Module` and its inputs. Loopwright gets it by way of ONNX."""

    title: str
    make: Callable
    make_small: Callable
    tf32: bool = False

    dtype = "float32"
    prepare_seconds = 220

    def shrunk(self):
        return replace(self, make=self.make_small)

    def problem(self, device, target, tuning):
        model, inputs = self.make()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            torch.onnx.export(model.eval(), tuple(inputs), path, dynamo=True, verbose=False)
            if tuning:
                lw.from_onnx(path).tune(target, seconds=tuning, progress=False)
            start = time.perf_counter()
            executable = lw.from_onnx(path).compile(target)
            seconds = time.perf_counter() - start
        if not executable.is_all_on_gpu:
            raise RuntimeError("a part of the model falls back to the CPU")

        def exact(*given):
            wide = (x.double() if x.is_floating_point() else x for x in given)
            return copy.deepcopy(model).double()(*wide)

        return Problem(executable, seconds, [x.to(device) for x in inputs], model.to(device), exact)


def matmul(rows, depth, columns, dtype):
    shapes = [(rows, depth), (depth, columns)]
    return Operator(f"matmul {rows}x{depth}x{columns}", dtype, shapes, ops.matmul, torch.matmul)


def dense(rows, depth, columns, dtype):
    return Operator(
        f"dense+gelu {rows}x{depth}x{columns}",
        dtype,
        [(rows, depth)],
        lambda x, w, b: ops.gelu(ops.dense(x, w, b)),
        lambda x, w, b: functional.gelu(functional.linear(x, w, b)),
        [(columns, depth), (columns,)],
    )


def conv(channels, filters, side, window, dtype, stride=1, groups=1, batch=32):
    def by(function):
        return lambda x, w: function(x, w, None, stride, window // 2, 1, x.shape[1] // w.shape[1])

    kind, step = "conv" if groups == 1 else "depthwise", f"/{stride}" * (stride > 1)
    return Operator(
        f"{kind} {channels}-{filters} {batch}x{side}x{side} {window}x{window}{step}",
        dtype,
        [(batch, channels, side, side)],
        by(ops.conv),
        by(functional.conv2d),
        [(filters, channels // groups, window, window)],
    )


def attention(heads, tokens, depth, dtype):
    def causal(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def head_by_head(*operands):
        split = zip(*(x.split(1, 1) for x in operands), strict=True)
        return torch.cat([causal(*head) for head in split], 1)

    return Operator(
        f"causal attention {heads}x{tokens}x{depth}",
        dtype,
        [(1, heads, tokens, depth)] * 3,
        partial(ops.attention, causal=True),
        causal,
        reference=head_by_head,
    )


def histogram(count, bins):
    """Of numbers from 0 to 1. With a power of two for `bins`, no rounding decides a bin."""

    def ours(X):
        def update(i):  # as in the peer, 1 is in the last bin, and numbers out of range in none
            which = te.min(te.max((X[i] * bins).astype("int32"), 0), bins - 1)
            return which, ((X[i] >= 0) & (X[i] <= 1)).astype("float32")

        return te.scatter(ops.full((bins,), 0.0), X.shape, update, te.sum)

    def peer(x):
        return torch.histc(x, bins, 0, 1)

    title = f"histogram {count} into {bins}"
    return Operator(title, "float32", [(count,)], ours, peer, draw=torch.rand)


def name_of(row):
    return f"{row.title} {row.dtype}{', TF32 peers' * row.tf32}"


_CONV = conv(64, 64, 56, 3, "float32")
_RESNET = Model(
    "ResNet-50 32x224x224",
    partial(networks.resnet, 32, 224),
    partial(networks.resnet, 1, 8, width=2, depths=[1], classes=5),
)
_ROWS = [
    *(
        matmul(n, n, n, dtype)
        for dtype in ("float32", "float16", "bfloat16")
        for n in (1024, 2048, 4096, 8192)
    ),
    matmul(16384, 4096, 64, "float32"),
    matmul(1, 8192, 8192, "float16"),
    matmul(16, 4096, 14336, "bfloat16"),
    dense(4096, 768, 3072, "float32"),
    dense(4096, 768, 3072, "float16"),
    _CONV,
    replace(_CONV, tf32=True),
    conv(256, 256, 14, 3, "float16"),
    conv(3, 64, 224, 7, "float16", stride=2),
    conv(144, 144, 56, 3, "float32", groups=144),
    Operator("softmax 8192x4096", "float32", [(8192, 4096)], ops.softmax, lambda x: x.softmax(-1)),
    Operator(
        "layer norm 32768x768",
        "float32",
        [(32768, 768), (768,), (768,)],
        ops.layer_norm,
        lambda x, scale, shift: functional.layer_norm(x, scale.shape, scale, shift),
    ),
    Operator(
        "RMS norm 8192x4096",
        "bfloat16",
        [(8192, 4096), (4096,)],
        partial(ops.rms_norm, eps=1e-5),
        lambda x, scale: functional.rms_norm(x, scale.shape, scale, 1e-5),
    ),
    attention(8, 4096, 64, "float16"),
    attention(8, 16384, 64, "float16"),
    histogram(1 << 20, 256),
    Operator(f"running sum {1 << 20}", "float32", [(1 << 20,)], ops.cumsum, lambda x: x.cumsum(0)),
    # The models come last, in one batch, as a batch waits for its slowest row.
    Model(
        "MiniLM-L6 32x128",
        partial(networks.minilm, 32, 128),
        partial(networks.minilm, 2, 4, words=9, width=8, heads=2, layers=1),
    ),
    _RESNET,
    replace(_RESNET, tf32=True),
]
ROWS = {name_of(row): row for row in _ROWS}
