"""The primitives that rearrange the loops of one stage."""

import itertools

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from tests.support import assert_multiplies, chain, integers, matmul, run, sum_of
from tutorials.matmul import schedule_by_hand


@pytest.mark.parametrize("how", ["factor", "nparts"])
@pytest.mark.parametrize("size", [1, 4, 7, 30, 100])
def test_a_split_need_not_divide(how, size):
    A, total = sum_of(30)
    s = te.create_schedule(total.op)
    s[total].split(total.op.reduce_axis[0], **{how: size})
    assert run(s, [A, total], np.arange(30)) == 435


@pytest.mark.parametrize("inner", [3, 9])
def test_a_split_of_a_split_counts_each_term_once(inner):
    A, total = sum_of(30)
    s = te.create_schedule(total.op)
    _, k = s[total].split(total.op.reduce_axis[0], factor=7)
    s[total].split(k, factor=inner)
    assert run(s, [A, total], np.arange(30)) == 435


def test_an_empty_fuse_that_is_split_clears_the_total_once():
    A, total = sum_of(10)
    s = te.create_schedule(total.op)
    s[total].split(s[total].fuse(), nparts=20)
    assert run(s, [A, total], np.arange(10)) == 45


@pytest.mark.parametrize("order", list(itertools.permutations(range(6)))[::23], ids=str)
def test_any_order_of_tiled_loops_multiplies(order):
    A, B, C = matmul(13, 11, 21)
    s = te.create_schedule(C.op)
    loops = [*s[C].tile(*C.op.axis, 4, 8), *s[C].split(C.op.reduce_axis[0], 3)]
    s[C].parallel(loops[0])
    s[C].unroll(loops[2])
    s[C].vectorize(loops[3])
    s[C].reorder(*(loops[n] for n in order))
    assert_multiplies(lw.build(s, [A, B, C]), A, B, C)


def test_reorder_moves_only_the_loops_that_it_names():
    *_, C = matmul(2, 2, 2)
    s = te.create_schedule(C.op)
    s[C].reorder(C.op.reduce_axis[0], C.op.axis[0])
    assert [loop.name for loop in s[C].loops] == ["k", "j", "i"]


@pytest.mark.parametrize("lanes", [1, 3, 8, 20, 1000])
def test_fused_loops_vectorize_at_any_width(lanes):
    A, _, C = chain(5, 7, 3)
    s = te.create_schedule(C.op)
    outer, inner = s[C].split(s[C].fuse(*C.op.axis), lanes)
    s[C].parallel(outer)
    s[C].vectorize(inner)
    a = integers(5, 7, 3)
    np.testing.assert_array_equal(run(s, [A, C], a), (a + 1) * 2)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 513, 131), (64, 64, 64)], ids=str)
def test_the_tutorials_schedule_fits_any_shape(shape):
    args = matmul(*shape)
    assert_multiplies(lw.build(schedule_by_hand(*args), args), *args)


def test_building_leaves_the_schedule_open_to_more_primitives():
    A, B, C = matmul(9, 9, 9)
    s = te.create_schedule(C.op)
    before = str(lw.lower(s, [A, B, C]))
    assert_multiplies(lw.build(s, [A, B, C]), A, B, C)
    assert str(lw.lower(s, [A, B, C])) == before
    s[C].vectorize(C.op.axis[1])
    assert_multiplies(lw.build(s, [A, B, C]), A, B, C)
