"""The suite: common operators, at sizes from real models. Convolutions have "same" padding."""

import numpy as np

from benchmarks.lazy import functional, jax, jnp, torch
from benchmarks.workload import Workload
from loopwright import ops, te


def matmul(*sizes):
    *batch, rows, depth, columns = sizes
    return Workload(
        f"matmul {'x'.join(map(str, sizes))}",
        [(*batch, rows, depth), (*batch, depth, columns)],
        ops.matmul,
        lambda a, b, out: torch.matmul(a, b, out=out),
        jnp.matmul,
        np.matmul,
        "out = MatMul(a, b)",
    )


def conv(channels, filters, side, window, stride=1, groups=1):
    kind = "conv" if groups == 1 else "depthwise"
    pad = window // 2
    return Workload(
        f"{kind} {channels}-{filters} {side}x{side} {window}x{window}{f'/{stride}' * (stride > 1)}",
        [(1, channels, side, side)],
        lambda x, w: ops.conv(x, w, None, stride, pad, groups=groups),
        lambda x, w, _: functional.conv2d(x, w, None, stride, pad, groups=groups),
        lambda x, w: jax.lax.conv_general_dilated(
            x, w, [stride] * 2, [(pad, pad)] * 2, feature_group_count=groups
        ),
        onnx=f"out = Conv<strides={[stride] * 2}, pads={[pad] * 4}, group={groups}>(a, b)",
        constants=[(filters, channels // groups, window, window)],
    )


def blur(X):
    rows, columns = X.shape
    Across = te.compute(
        (rows, columns - 2), lambda y, x: (X[y, x] + X[y, x + 1] + X[y, x + 2]) * (1 / 3)
    )
    return te.compute(
        (rows - 2, columns - 2),
        lambda y, x: (Across[y, x] + Across[y + 1, x] + Across[y + 2, x]) * (1 / 3),
    )


def blur_by_slices(x, *_):
    across = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) * (1 / 3)
    return (across[:-2] + across[1:-1] + across[2:]) * (1 / 3)


def distances(P, Q):
    k = te.reduce_axis((0, P.shape[1]), name="k")
    return te.compute((P.shape[0], Q.shape[0]), lambda i, j: te.sum(abs(P[i, k] - Q[j, k]), axis=k))


def standardised(x, scale, shift):
    centred = x - x.mean(-1, keepdims=True)
    return centred / ((centred * centred).mean(-1, keepdims=True) + 1e-5) ** 0.5 * scale + shift


SUITE = [
    matmul(1024, 1024, 1024),
    matmul(128, 768, 3072),
    matmul(1000, 997, 1021),
    matmul(64, 64, 64),
    matmul(1, 4096, 4096),
    matmul(12, 128, 64, 128),
    Workload(
        "dense+gelu 128x768x3072",
        [(128, 768)],
        lambda x, w, b: ops.gelu(ops.dense(x, w, b)),
        lambda x, w, b, _: functional.gelu(functional.linear(x, w, b)),
        lambda x, w, b: jax.nn.gelu(x @ w.T + b, approximate=False),
        onnx="y = Gemm<transB=1>(a, b, c) out = Gelu(y)",
        constants=[(3072, 768), (3072,)],
    ),
    conv(3, 64, 224, 7, stride=2),
    conv(64, 64, 56, 3),
    conv(128, 128, 28, 3),
    conv(512, 512, 7, 3),
    conv(256, 64, 56, 1),
    conv(144, 144, 56, 3, groups=144),
    Workload(
        "softmax 1536x512",
        [(1536, 512)],
        ops.softmax,
        lambda x, out: torch.softmax(x, -1, out=out),
        jax.nn.softmax,
        onnx="out = Softmax(a)",
    ),
    Workload(
        "layer norm 1024x768",
        [(1024, 768), (768,), (768,)],
        ops.layer_norm,
        lambda x, scale, shift, _: functional.layer_norm(x, (768,), scale, shift),
        standardised,
        lambda x, scale, shift, _: standardised(x, scale, shift),
        "out = LayerNormalization(a, b, c)",
    ),
    Workload(
        "attention 12x512x64",
        [(1, 12, 512, 64)] * 3,
        ops.attention,
        lambda q, k, v, _: functional.scaled_dot_product_attention(q, k, v),
        lambda q, k, v: jax.nn.softmax(q @ k.swapaxes(-1, -2) / 8) @ v,
        onnx="out = Attention(a, b, c)",
    ),
    Workload(
        "transpose 2048x2048",
        [(2048, 2048)],
        ops.transpose,
        lambda x, out: out.copy_(x.T),
        jnp.transpose,
        lambda x, out: np.copyto(out, x.T),
        "out = Transpose(a)",
    ),
    Workload(
        "sum 2048x2048",
        [(2048, 2048)],
        ops.sum,
        lambda x, _: x.sum(),
        jnp.sum,
        lambda x, out: x.sum(out=out),
        "out = ReduceSum<keepdims=0>(a)",
    ),
    Workload(
        "blur 2048x2048", [(2048, 2048)], blur, blur_by_slices, blur_by_slices, blur_by_slices
    ),
    Workload(
        "L1 distances 512x512x256",
        [(512, 256)] * 2,
        distances,
        lambda p, q, _: torch.cdist(p, q, 1),
        lambda p, q: abs(p[:, None] - q).sum(-1),
    ),
]
