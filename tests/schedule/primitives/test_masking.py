"""`skip_masked` keeps the answer of the definition, even where hidden terms count."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.autotune.cpu.test_rules import picked
from tests.support import automatically, integers, run

N, DEPTH = 70, 8
MASKS = {
    "causal": lambda i, j: j <= i,
    "strict": lambda i, j: j < i,  # which hides all of the first row
    "window": lambda i, j: abs(i - j) < 9,
    "blocks": lambda i, j: i // 16 == j // 16,
    "prefix": lambda i, j: (j <= i) | (j < 16),
    "causal and dilated": lambda i, j: (j <= i) & ((i - j) % 2 == 0),
}


def attention(mask, fill):
    S, V = te.placeholder((N, N), name="S"), te.placeholder((N, DEPTH), name="V")
    k = te.reduce_axis((0, N), name="k")
    Masked = te.compute(S.shape, lambda i, j: te.if_then_else(mask(i, j), S[i, j], fill))
    Top = te.compute((N,), lambda i: te.max(Masked[i, k], axis=k), name="Top")
    Exp = te.compute(S.shape, lambda i, j: te.exp(Masked[i, j] - Top[i]))
    Total = te.compute((N,), lambda i: te.sum(Exp[i, k], axis=k), name="Total")
    Out = te.compute(V.shape, lambda i, d: te.sum(Exp[i, k] / Total[i] * V[k, d], axis=k))
    return [S, V, Out], [Top, Total, Out]


@pytest.mark.parametrize(("mask", "fill"), [*((x, -np.inf) for x in MASKS), ("causal", -9.0)])
def test_masked_attention_agrees_with_numpy_on_any_values(mask, fill):
    args, reductions = attention(MASKS[mask], fill)
    s = te.create_schedule(args[-1].op)
    for tensor in reductions:
        s.skip_masked(tensor)
    scores, values = integers(N, N), integers(N, DEPTH)
    scores[5, 60], scores[30, 28], scores[40] = np.nan, np.inf, -np.inf
    spoilt = values.copy()
    spoilt[50, 1], spoilt[20, 2] = np.nan, np.inf
    for v in (values, spoilt):
        with np.errstate(invalid="ignore"):
            masked = np.where(MASKS[mask](*np.ogrid[:N, :N]), np.float64(scores), fill)
            weights = np.exp(masked - masked.max(1, keepdims=True))
            expected = ((weights / weights.sum(1, keepdims=True))[..., None] * v).sum(1)
        for got in (run(s, args, scores, v), automatically(args, scores, v)):
            np.testing.assert_allclose(got, expected, atol=1e-5)


BIASES = {
    "added": lambda x, where, i, j: x + where(j <= i, 0.0, -np.inf),
    "large": lambda x, where, i, j: x + where(abs(i - j) < 9, 0.0, -1e9),
    "sloped": lambda x, where, i, j: x / 2 - 0.25 * (i - j) - where(j <= i, 0.0, np.inf),
}


@pytest.mark.parametrize("bias", BIASES.values(), ids=list(BIASES))
def test_a_mask_that_is_added_to_a_product_is_skipped_and_right_on_any_values(bias):
    Q, K, V = (te.placeholder((N, DEPTH), name=name) for name in "QKV")
    d, k = te.reduce_axis((0, DEPTH)), te.reduce_axis((0, N))
    Dot = te.compute((N, N), lambda i, j: te.sum(Q[i, d] * K[j, d], axis=d), name="Dot")
    Score = te.compute((N, N), lambda i, j: bias(Dot[i, j], te.if_then_else, i, j))
    Top = te.compute((N,), lambda i: te.max(Score[i, k], axis=k))
    Out = te.compute(V.shape, lambda i, e: te.sum(te.exp(Score[i, k] - Top[i]) * V[k, e], axis=k))
    s = picked(args := [Q, K, V, Out])
    assert sum(stage.name == "Dot.hidden" for stage in s.stages) == 2
    q, v = integers(N, DEPTH), integers(N, DEPTH)
    for odd in (1, 2.0**32, np.inf, np.nan):  # the second outweighs -1e9
        keys = integers(N, DEPTH)
        keys[60] = 0
        keys[60, 3] = odd
        with np.errstate(invalid="ignore"):
            dots = (q[:, None] * keys).sum(2)
            scores = bias(
                dots, lambda *x: np.float32(np.where(*x)), *np.float32(np.indices((N, N)))
            )
            expected = (np.exp(scores - scores.max(1, keepdims=True))[..., None] * v).sum(1)
        np.testing.assert_allclose(run(s, args, q, keys, v), expected, atol=1e-5)


def test_a_range_that_grows_becomes_a_mask_so_that_operands_can_be_packed():
    L, B = te.placeholder((40, 40)), te.placeholder((40, 24))

    def element(i, j):
        k = te.reduce_axis((te.max(i - 20, 0), i + 1))
        return te.sum(L[i, k] * B[k, j], axis=k)

    C = te.compute(B.shape, element)
    s = te.create_schedule(C.op)
    stage = s[s.skip_masked(C)]
    s.pack(B, C, [stage.op.axis[1], stage.op.reduce_axis[0]])
    a, b = integers(40, 40), integers(40, 24)
    np.testing.assert_array_equal(run(s, [L, B, C], a, b), np.triu(np.tril(a), -20) @ b)


@pytest.mark.parametrize("reducer", ["sum", "max"])
def test_a_fill_is_not_read_for_a_row_that_hides_nothing(reducer):
    A, B, Where = te.placeholder((N, N)), te.placeholder((N,)), te.placeholder((N,), "int32")
    k, reduce = te.reduce_axis((0, N)), getattr(te, reducer)
    a, b, where = integers(N, N), integers(N), np.arange(1, N + 1, dtype=np.int32)
    expected = getattr(np, reducer)(np.where(np.tri(N), a, np.roll(b, -1)[:, None]), 1)
    for at in (lambda i: i + 1, lambda i: Where[i]):
        Y = te.compute((N,), lambda i, at=at: reduce(te.if_then_else(k <= i, A[i, k], B[at(i)]), k))
        np.testing.assert_array_equal(automatically([A, B, Where, Y], a, b, where), expected)


def test_the_rules_skip_only_terms_that_are_likely_to_vanish():
    def steps(fill):
        A, B, k = te.placeholder((N, N)), te.placeholder((N, N)), te.reduce_axis((0, N))
        L = te.compute((N, N), lambda i, j: te.if_then_else(j <= i, A[i, j], fill))
        s = picked([A, B, te.compute((N, N), lambda i, j: te.sum(L[i, k] * B[k, j], k))])
        return {step[0] for step in s.trace.steps}

    assert "skip_masked" in steps(0.0) - steps(0.5)


def test_a_mask_whose_hidden_terms_differ_is_refused():
    A, k = te.placeholder((8, 8)), te.reduce_axis((0, 8))
    Y = te.compute((8,), lambda i: te.sum(te.if_then_else(k <= i, A[i, k], A[k, i]), k), name="Y")
    with pytest.raises(lw.ScheduleError, match="Y is not a reduction with terms that a mask"):
        te.create_schedule(Y.op).skip_masked(Y)
