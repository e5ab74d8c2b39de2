"""Attention on halves is one kernel that stores no scores, whatever its mask or bias."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import loopwright as lw
from loopwright import graph, ops, te
from tests.cuda.support import call, offered

TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3}


def operands(queries, keys, depth=32, width=32, dtype="float16", heads=(2,)):
    shapes = (queries, depth), (keys, depth), (keys, width)
    tensors = [
        te.placeholder((*heads, *x), dtype, name) for x, name in zip(shapes, "QKV", strict=True)
    ]
    rng = np.random.default_rng(0)
    return tensors, [rng.standard_normal(x.shape).astype(x.type.numpy) for x in tensors]


def exact(arrays, **options):
    wide = (torch.from_numpy(x.astype("f8")) for x in arrays)
    return functional.scaled_dot_product_attention(*wide, **options).numpy()


def assert_fused_and_right(args, arrays, wanted, target="cuda", count=2):
    tolerance = TOLERANCES.get(args[-1].dtype, 1e-5)
    for kernel in offered(args, target, count):
        assert "lw_exp2_flushed" in kernel.get_source("cu")
        got = call(kernel, args, *arrays).astype("f8")
        np.testing.assert_allclose(got, wanted, tolerance, tolerance / 100 + 2e-6)


@pytest.mark.sanitized
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("sizes", "dtype", "causal"),
    [
        ((128, 128, 64, 64), "float16", True),
        ((70, 150, 24, 40), "float16", False),
        ((131, 77, 20, 17), "bfloat16", True),
        ((17, 19, 16, 16), "float16", True),
        ((65, 32, 16, 16), "float16", False),
        ((50, 45, 20, 24), "float32", True),
    ],
)
def test_it_matches_pytorch_to_the_rounding_of_the_result(sizes, dtype, causal, arch):
    tensors, arrays = operands(*sizes, dtype)
    args = [*tensors, ops.attention(*tensors, causal=causal)]
    assert_fused_and_right(args, arrays, exact(arrays, is_causal=causal), f"cuda -arch={arch}")


@pytest.mark.parametrize("dtype", ["bool", "float16"])
def test_a_mask_may_be_data_and_a_row_that_sees_nothing_is_zero(dtype):
    tensors, arrays = operands(70, 90)
    mask = np.random.default_rng(1).standard_normal((70, 90)).astype("f2")
    mask[3] = mask[5, :80] = -np.inf
    mask = mask > 0 if dtype == "bool" else mask
    M = te.placeholder(mask.shape, dtype, "M")
    wanted = exact(
        arrays, attn_mask=torch.from_numpy(mask if dtype == "bool" else mask.astype("f8"))
    )
    assert not wanted[:, 3].any()
    assert_fused_and_right([*tensors, M, ops.attention(*tensors, M)], [*arrays, mask], wanted)


def written_out(Q, K, V, score):
    """Attention by hand, with two heads of Q for each of K and V, and a float32 result."""
    (heads, queries, depth), keys = Q.shape, K.shape[1]
    d = te.reduce_axis((0, depth), name="d")
    k, m, n = (te.reduce_axis((0, keys), name="k") for _ in range(3))
    S = te.compute(
        (heads, queries, keys),
        lambda h, i, j: te.sum(
            Q[h, i, d].astype("float32") * K[h // 2, j, d].astype("float32"), axis=d
        ),
    )
    X = te.compute(S.shape, lambda h, i, j: score(S[h, i, j], h, i, j))
    Top = te.compute((heads, queries), lambda h, i: te.max(X[h, i, m], axis=m))
    P = te.compute(S.shape, lambda h, i, j: te.exp(X[h, i, j] - Top[h, i]))
    Total = te.compute(Top.shape, lambda h, i: te.sum(P[h, i, n], axis=n))
    Sum = te.compute(
        (heads, queries, V.shape[2]),
        lambda h, i, e: te.sum(P[h, i, k] * V[h // 2, k, e].astype("float32"), axis=k),
    )
    return te.compute((queries, heads, V.shape[2]), lambda i, h, e: Sum[h, i, e] / Total[h, i])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_window_a_bias_and_a_soft_cap_keep_the_precision_of_float32(dtype):
    (_, K, V), (_, k, v) = operands(200, 200, 16, 16, dtype, heads=(1,))
    (Q, *_), (q, *_) = operands(200, 200, 16, 16, dtype)

    def score(s, h, i, j):
        capped = 3 * te.tanh(s / 8) + (j - i).astype("float32") * (h + 1).astype("float32") / 64
        return te.if_then_else((j <= i) & (i - j < 40), capped, -np.inf)

    h, i, j = np.ogrid[:2, :200, :200]
    capped = 3 * np.tanh(q.astype("f8") @ k.astype("f8").mT / 8) + (j - i) * (h + 1) / 64
    weights = np.exp(capped) * ((j <= i) & (i - j < 40))
    wanted = (weights / weights.sum(-1, keepdims=True) @ v.astype("f8")).swapaxes(0, 1)
    assert_fused_and_right([Q, K, V, written_out(Q, K, V, score)], [q, k, v], wanted)


def test_a_hidden_key_may_be_nan_and_a_hidden_value_counts_as_it_does_on_a_cpu():
    tensors, arrays = operands(64, 300)
    arrays[1][:, 64:], arrays[2][1, 299, 7] = np.nan, np.nan
    args = [*tensors, ops.attention(*tensors, causal=True)]
    lw.compile(args, "llvm")(*arrays, wanted := np.empty((2, 64, 32), "f2"))
    assert np.isnan(wanted).sum() == 64
    got = call(lw.compile(args, "cuda"), args, *arrays)
    np.testing.assert_allclose(got, wanted, 2e-3, 1e-5)


def test_a_model_keeps_it_in_one_kernel():
    _, arrays = operands(64, 64)
    q, k, v = (graph.input(name, x.shape, "float16") for x, name in zip(arrays, "qkv", strict=True))
    merged = graph.reshape(graph.transpose(graph.attention(q, k, v), (1, 0, 2)), (64, 64))
    model = graph.Graph([q, k, v], [merged]).compile("cuda")
    assert model.arena_bytes < 2 * 64 * 64
    np.testing.assert_allclose(
        model.run(arrays)[0], exact(arrays).swapaxes(0, 1).reshape(64, 64), 1e-3, 2e-5
    )


def test_one_kernel_serves_every_length():
    heads, queries, keys = (te.var(name) for name in ("heads", "queries", "keys"))
    Q, K, V = (te.placeholder((heads, n, 16), "float16") for n in (queries, keys, keys))
    kernel = lw.compile(args := [Q, K, V, ops.attention(Q, K, V, causal=True)], "cuda")
    assert "lw_exp2_flushed" in kernel.get_source("cu")
    for sizes in ((1, 1), (140, 70), (3, 0), (5, 260)):
        _, arrays = operands(*sizes, 16, 16)
        got = call(kernel, args, *arrays, shapes=[arrays[0].shape])
        np.testing.assert_allclose(got, exact(arrays, is_causal=True), 1e-3, 2e-5)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_it_allocates_nothing_quadratic(arch):
    Q, K, V = (te.placeholder((8, 16384, 64), "float16") for _ in range(3))
    kernel = lw.compile([Q, K, V, ops.attention(Q, K, V, causal=True)], f"cuda -arch={arch}")
    blocks = [
        int(x.split()[0]) for x in kernel.get_source("cu").split(": ")[1:] if " blocks" in x[:20]
    ]
    assert max(blocks) <= 8 * 16384 // 64


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_it_may_be_written_as_a_softmax_between_two_products(dtype):
    (Q, K, V), arrays = operands(40, 50, dtype=dtype)
    arrays[:2] = (np.round(x * 2) / 4 for x in arrays[:2])  # so that the scores are exact
    args = [Q, K, V, ops.matmul(ops.softmax(ops.matmul(Q, ops.transpose(K, (0, 2, 1)))), V)]
    assert_fused_and_right(args, arrays, exact(arrays, scale=1), count=1)


def test_heads_may_share_their_keys_and_values():
    (Q, *_), (q, *_) = operands(64, 40, heads=(2, 3))
    (_, K, V), (_, k, v) = operands(64, 40, heads=(2, 1))
    assert_fused_and_right([Q, K, V, ops.attention(Q, K, V)], [q, k, v], exact([q, k, v]), count=1)


@pytest.mark.parametrize(
    ("head", "dtype", "arch"), [(40, "float16", "sm_90"), (256, "float32", "sm_75")]
)
def test_a_symbolic_length_goes_with_any_head(head, dtype, arch):
    Q, K, V = (te.placeholder((2, n, head), dtype) for n in (te.var("n"), 19, 19))
    kernel = lw.compile(args := [Q, K, V, ops.attention(Q, K, V)], f"cuda -arch={arch}")
    assert "lw_exp2_flushed" in kernel.get_source("cu")
    _, arrays = operands(33, 19, head, head, dtype)
    got = call(kernel, args, *arrays, shapes=[arrays[0].shape])
    np.testing.assert_allclose(got, exact(arrays), 1e-3, 2e-5)


def test_what_cannot_be_one_kernel_is_several():
    tensors, arrays = operands(32, 32)
    Result = ops.attention(*tensors)
    args = [*tensors, *te.compute(Result.shape, lambda *i: (Result[i], Result[i] * 2))]
    outputs = [np.empty((2, 32, 32), "f2") for _ in range(2)]
    lw.compile(args, "cuda")(*arrays, *outputs)
    np.testing.assert_allclose(outputs, [exact(arrays), 2 * exact(arrays)], 2e-3, 1e-4)


def test_the_loops_mean_the_same_in_the_interpreter():
    tensors, _ = operands(20, 20, 16, 16, heads=())
    args = [*tensors, ops.attention(*tensors, causal=True)]
    names = {"te": te}
    exec(lw.compile(args, "cuda -arch=sm_80").script(), names)
    assert lw.check(names["schedule"](*args), args, target="cuda").is_interpreted
