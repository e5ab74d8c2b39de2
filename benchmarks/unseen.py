"""Ten less common operators, at awkward sizes, each in plain `te`."""

import numpy as np

from benchmarks.lazy import functional, jax, jnp, torch
from benchmarks.workload import Workload
from loopwright import ops, te


def over(count):
    return te.reduce_axis((0, count), name="k")


def gaussian_kernel(P, Q):
    k = over(P.shape[1])
    return te.compute(
        (P.shape[0], Q.shape[0]),
        lambda i, j: te.exp(te.sum((P[i, k] - Q[j, k]) ** 2, axis=k) * -0.01),
    )


def gaussian_by_products(xp):
    return lambda p, q, *_: xp.exp(((p * p).sum(1)[:, None] + (q * q).sum(1) - 2 * p @ q.T) * -0.01)


def cosine_similarity(P, Q):
    k = over(P.shape[1])
    Lengths = [
        te.compute(X.shape[:1], lambda i, X=X: te.rsqrt(te.sum(X[i, k] * X[i, k], axis=k)))
        for X in (P, Q)
    ]
    return te.compute(
        (P.shape[0], Q.shape[0]),
        lambda i, j: te.sum(Q[j, k] * P[i, k], axis=k) * Lengths[0][i] * Lengths[1][j],
    )


def cosine_by_products(p, q, *_):
    return (p / (p * p).sum(1)[:, None] ** 0.5) @ (q / (q * q).sum(1)[:, None] ** 0.5).T


def gated(X, Gate, Up):
    return ops.multiply(ops.silu(ops.dense(X, Gate)), ops.dense(X, Up))


def log_sum_exp(X):
    k = over(X.shape[1])
    Top = te.compute(X.shape[:1], lambda i: te.max(X[i, k], axis=k))
    return te.compute(
        X.shape[:1], lambda i: te.log(te.sum(te.exp(X[i, k] - Top[i]), axis=k)) + Top[i]
    )


def cost_volume(Left, Right):
    """For each shift, how well the channels of two images agree."""
    channels, height, width = Left.shape
    k = over(channels)
    return te.compute(
        (9, height, width), lambda d, y, x: te.sum(Left[k, y, x] * Right[k, y, x + d], axis=k)
    )


def cost_volume_by_slices(xp):
    return lambda a, b, *_: xp.stack([(a * b[:, :, d : d + a.shape[2]]).sum(0) for d in range(9)])


def corner_response(X):
    height, width = X.shape
    Across = te.compute((height - 2, width - 2), lambda y, x: X[y + 1, x + 2] - X[y + 1, x])
    Down = te.compute((height - 2, width - 2), lambda y, x: X[y + 2, x + 1] - X[y, x + 1])
    r, q = over(3), over(3)

    def moment(A, B):
        return te.compute(
            (height - 4, width - 4),
            lambda y, x: te.sum(A[y + r, x + q] * B[y + r, x + q], axis=[r, q]),
        )

    A, B, C = moment(Across, Across), moment(Across, Down), moment(Down, Down)
    return te.compute(
        A.shape, lambda y, x: A[y, x] * C[y, x] - B[y, x] ** 2 - 0.04 * (A[y, x] + C[y, x]) ** 2
    )


def corner_response_by_slices(image, *_):
    across, down = image[1:-1, 2:] - image[1:-1, :-2], image[2:, 1:-1] - image[:-2, 1:-1]

    def moment(x):
        rows = x[:-2] + x[1:-1] + x[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    a, b, c = moment(across * across), moment(across * down), moment(down * down)
    return a * c - b**2 - 0.04 * (a + c) ** 2


def pixel_shuffle(X):
    channels, height, width = X.shape
    return te.compute(
        (channels // 4, 2 * height, 2 * width),
        lambda c, y, x: X[c * 4 + y % 2 * 2 + x % 2, y // 2, x // 2],
    )


def shuffled(x):
    channels, height, width = x.shape
    return (
        x.reshape(-1, 2, 2, height, width)
        .transpose(0, 3, 1, 4, 2)
        .reshape(channels // 4, 2 * height, 2 * width)
    )


def group_norm_and_silu(x):
    groups = x.reshape(2, 8, -1)
    scaled = (groups - groups.mean(-1, keepdims=True)) / jnp.sqrt(
        groups.var(-1, keepdims=True) + 1e-5
    )
    return jax.nn.silu(scaled).reshape(x.shape)


UNSEEN = [
    Workload(
        "Gaussian kernel 613x499x45",
        [(613, 45), (499, 45)],
        gaussian_kernel,
        *map(gaussian_by_products, (torch, jnp, np)),
    ),
    Workload(
        "cosine similarity 333x1009x301",
        [(333, 301), (1009, 301)],
        cosine_similarity,
        *[cosine_by_products] * 3,
    ),
    Workload(
        "gated dense 37x509x1361",
        [(37, 509)],
        gated,
        lambda x, gate, up, _: functional.silu(x @ gate.T) * (x @ up.T),
        lambda x, gate, up: jax.nn.silu(x @ gate.T) * (x @ up.T),
        onnx="g = Gemm<transB=1>(a, b) u = Gemm<transB=1>(a, c) "
        "s = Sigmoid(g) h = Mul(g, s) out = Mul(h, u)",
        constants=[(1361, 509)] * 2,
    ),
    Workload(
        "log-sum-exp 977x1201",
        [(977, 1201)],
        log_sum_exp,
        lambda x, out: torch.logsumexp(x, 1, out=out),
        lambda x: jax.nn.logsumexp(x, 1),
        onnx="axes = Constant<value_ints=[1]>() out = ReduceLogSumExp<keepdims=0>(a, axes)",
    ),
    Workload(
        "cost volume 9x47x155x33",
        [(33, 47, 155), (33, 47, 163)],
        cost_volume,
        *map(cost_volume_by_slices, (torch, jnp, np)),
    ),
    Workload(
        "corner response 1081x723", [(1081, 723)], corner_response, *[corner_response_by_slices] * 3
    ),
    Workload(
        "pixel shuffle 52x91x123",
        [(52, 91, 123)],
        pixel_shuffle,
        lambda x, _: functional.pixel_shuffle(x, 2),
        shuffled,
        lambda x, _: shuffled(x),
    ),
    Workload(
        "group norm+silu 2x72x45x61",
        [(2, 72, 45, 61)],
        lambda x: ops.silu(ops.group_norm(x, 8)),
        lambda x, _: functional.silu(functional.group_norm(x, 8)),
        group_norm_and_silu,
    ),
    Workload(
        "conv 3-D 11-26 13x21x19 3x3x3",
        [(1, 11, 13, 21, 19)],
        lambda x, w: ops.conv(x, w, padding=1),
        lambda x, w, _: functional.conv3d(x, w, padding=1),
        lambda x, w: jax.lax.conv(x, w, (1, 1, 1), "SAME"),
        onnx="out = Conv<pads=[1, 1, 1, 1, 1, 1]>(a, b)",
        constants=[(26, 11, 3, 3, 3)],
    ),
    Workload(
        "tensor contraction 23x19x87x17x29",
        [(23, 87, 19), (17, 87, 29)],
        lambda a, b: ops.einsum("akb,ckd->acbd", a, b),
        lambda a, b, _: torch.einsum("akb,ckd->acbd", a, b).contiguous(),
        lambda a, b: jnp.einsum("akb,ckd->acbd", a, b),
        lambda a, b, out: np.einsum("akb,ckd->acbd", a, b, out=out, optimize=True),
        'out = Einsum<equation="akb,ckd->acbd">(a, b)',
    ),
]
