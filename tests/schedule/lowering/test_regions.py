"""Regions through edges and masks, sliding windows and folded scans: small, and right."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.ir.visit import allocated
from tests.support import integers, run

EDGES = {
    "edge": lambda i, n: te.min(te.max(i, 0), n - 1),
    "wrap": lambda i, n: i % n,
    "reflect": lambda i, n: te.if_then_else(i < 0, -i, te.if_then_else(i < n, i, 2 * n - 2 - i)),
}


def blur(mode, height=37, width=21):
    A, edge = te.placeholder((height, width), name="A"), EDGES[mode]
    G = te.compute(A.shape, lambda y, x: A[y, edge(x - 1, width)] + A[y, x], name="G")
    V = te.compute(
        A.shape, lambda y, x: sum(G[edge(y + d, height), x] for d in (-2, 0, 1)), name="V"
    )
    return A, G, V


def blurred(a, mode):
    g = np.pad(a, ((0, 0), (1, 0)), mode)[:, :-1] + a
    padded = np.pad(g, ((2, 1), (0, 0)), mode)
    return padded[:-3] + padded[2:-1] + padded[3:]


def shape_of(name, s, args):
    (buffer,) = (x for x in allocated(lw.lower(s, args).kernel.body) if x.name == name)
    return tuple(map(int, buffer.extents))


def stores_to(name, s, args, *inputs):
    """Counts them in the interpreter, which also refuses a read of what was never written."""
    counts = []

    class Counting(lw.ir.interpreter._Interpreter):
        def _access(self, source, point, is_write):
            counts.append(is_write and source.name == name)
            return super()._access(source, point, is_write)

    function = lw.lower(s, args).kernel
    arrays = [*inputs, np.empty(args[-1].shape, "float32")]
    Counting(function, dict(zip(function.params, arrays, strict=True)), np.inf).run()
    return sum(counts)


@pytest.mark.parametrize("mode", EDGES)
def test_a_tile_needs_only_its_own_rows_of_a_producer_with_edges(mode):
    A, G, V = blur(mode)
    s = te.create_schedule(V.op)
    band, _ = s[V].split(V.op.axis[0], 8)
    s[G].compute_at(s[V], band)
    s[G].vectorize(G.op.axis[1])
    assert shape_of("G", s, [A, V]) == (11, 21)
    assert not lw.lower(s, [A, V]).checks
    a = integers(*A.shape)
    np.testing.assert_array_equal(run(s, [A, V], a), blurred(a, mode))


def test_so_does_a_tile_of_a_symbolic_height():
    A, G, V = blur("edge", te.var("n"))
    s = te.create_schedule(V.op)
    s[G].compute_at(s[V], s[V].split(V.op.axis[0], 8)[0])
    assert shape_of("G", s, [A, V]) == (11, 21)
    for a in (integers(1, 21), integers(19, 21)):
        np.testing.assert_array_equal(run(s, [A, V], a, shapes=[a.shape]), blurred(a, "edge"))


@pytest.mark.parametrize("mode", EDGES)
def test_a_sliding_window_computes_each_row_once_and_keeps_a_few(mode):
    A, G, V = blur(mode)
    s = te.create_schedule(V.op)
    s[G].compute_at(s[V], V.op.axis[0])
    s[G].store_root()
    a = integers(*A.shape)
    assert shape_of("G", s, [A, V]) == (4 + (mode == "reflect"), 21)  # row 0 reads row 2 there
    assert stores_to("G", s, [A, V], a) == (37 + 3 * (mode == "wrap")) * 21
    np.testing.assert_array_equal(run(s, [A, V], a), blurred(a, mode))


def test_a_window_slides_in_two_dimensions():
    A = te.placeholder((9, 12), name="A")
    G = te.compute(A.shape, lambda y, x: A[y, x] * 2, name="G")
    V = te.compute((8, 10), lambda y, x: G[y, x] + G[y + 1, x + 2], name="V")
    s = te.create_schedule(V.op)
    s[G].compute_at(s[V], V.op.axis[1])
    s[G].store_root()
    a = integers(9, 12)
    assert (shape_of("G", s, [A, V]), stores_to("G", s, [A, V], a)) == ((2, 12), 9 * 12)
    np.testing.assert_array_equal(run(s, [A, V], a), 2 * (a[:-1, :-2] + a[1:, 2:]))


def test_what_a_window_reads_can_be_computed_further_out():
    A, G, V = blur("edge")
    s = te.create_schedule(V.op)
    copy = s.cache_read(A, "local", [G])
    band, row = s[V].split(V.op.axis[0], 8)
    s[G].compute_at(s[V], row)
    s[G].store_at(s[V], band)
    s[copy].compute_at(s[V], band)
    a = integers(*A.shape)
    np.testing.assert_array_equal(run(s, [A, V], a), blurred(a, "edge"))


def test_threads_never_share_a_window():
    A, G, V = blur("edge")
    s = te.create_schedule(V.op)
    band, row = s[V].split(V.op.axis[0], 8)
    s[V].parallel(band)
    s[G].compute_at(s[V], row)
    s[G].store_root()
    lw.check(s, [A, V])
    assert stores_to("G", s, [A, V], integers(*A.shape)) == (37 + 4 * 3) * 21


def test_storage_cannot_be_inside_the_computation():
    A, G, V = blur("edge")
    s = te.create_schedule(V.op)
    s[G].store_at(s[V], V.op.axis[1])
    with pytest.raises(lw.ScheduleError, match="G is not attached"):
        lw.lower(s, [A, V])
    s[G].compute_at(s[V], V.op.axis[0])
    with pytest.raises(lw.ScheduleError, match=r"computed at V\.y, which is not inside"):
        lw.lower(s, [A, V])


def test_a_producer_leaves_out_what_a_mask_hides_from_its_reader():
    A, k = te.placeholder((16, 16), name="A"), te.reduce_axis((0, 16))
    G = te.compute(A.shape, lambda i, j: A[i, j] * 2, name="G")
    Sums = te.compute((16,), lambda i: te.sum(G[i, k], axis=k, where=k <= i))
    s = te.create_schedule(Sums.op)
    s[G].compute_at(s[Sums], s[Sums].split(Sums.op.axis[0], 4)[0])
    a = integers(16, 16)
    assert stores_to("G", s, [A, Sums], a) == 4 * (4 + 8 + 12 + 16)
    np.testing.assert_array_equal(run(s, [A, Sums], a), 2 * np.tril(a).sum(1))


@pytest.mark.parametrize(("back", "read", "kept"), [(1, 1, 2), (2, 1, 3), (1, 4, 4)])
def test_a_scan_keeps_only_the_rows_that_are_read(back, read, kept):
    A, S = te.placeholder((back, 5), name="A"), te.placeholder((12, 5))
    Next = te.compute(S.shape, lambda t, j: S[t - back, (j + 1) % 5] - S[t - 1, j])
    All = te.scan(A, Next, S, name="All")
    Last = te.compute((read, 5), lambda t, j: All[12 - read + t, j])
    s, a = te.create_schedule(Last.op), integers(back, 5)
    rows = list(a)
    while len(rows) < 12:
        rows.append(np.roll(rows[-back], -1) - rows[-1])
    assert shape_of("All", s, [A, Last]) == (kept, 5)
    np.testing.assert_array_equal(run(s, [A, Last], a), rows[-read:])
