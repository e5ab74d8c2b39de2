import os
import subprocess
import sys

import numpy as np
import pytest

import loopwright as lw
from loopwright import cache, ops, te
from loopwright.driver import building
from tests.support import ROOT, assert_multiplies, chain, integers, matmul, python


def entries():
    return sorted(cache.folder().glob("code/*/*"))


def projection(weights):
    X = te.placeholder((8, 32), name="X")
    return [X, ops.matmul(X, te.constant(weights))]


def test_a_second_build_compiles_nothing_and_takes_the_new_constants(monkeypatch):
    lw.compile(projection(integers(32, 48)))
    before = entries()
    monkeypatch.setattr(building, "lower", None)
    x, w = integers(8, 32), integers(32, 48, seed=1)
    np.testing.assert_array_equal(lw.compile(projection(w))(x), x @ w)
    assert entries() == before


def test_whatever_differs_is_compiled_anew():
    def kernel(
        offset=1.0, name="f", tensor="A", factor=2, target="llvm", swapped=False, lowered=False
    ):
        A, B = te.placeholder((8,), name=tensor), te.placeholder((8,), name="B")
        C = te.compute((8,), lambda i: A[i] - B[i] + offset, name="C")
        s, args = te.create_schedule(C.op), [B, A, C] if swapped else [A, B, C]
        s[C].unroll(s[C].split(C.op.axis[0], factor)[1])
        module = lw.build(lw.lower(s, args, name) if lowered else s, args, target, name=name)
        return repr(module), module.get_source()

    changes = [
        {},
        {"offset": 2.0},
        {"name": "g"},
        {"tensor": "a b"},
        {"tensor": "a_b"},
        {"factor": 4},
    ]
    changes += [{"swapped": True}, {"target": "llvm -mtriple=aarch64-linux-gnu"}]
    for lowered in (False, True):
        assert len({kernel(**change, lowered=lowered) for change in changes}) == len(changes)


def test_the_order_of_the_sizes_does_not_depend_on_what_is_cached(tmp_path):
    for names in ("nm", "mn"):
        sizes = {name: te.var(name) for name in names}
        n, m = sizes["n"], sizes["m"]
        Flat = te.placeholder((n * m,))
        Grid = te.compute((n, m), lambda i, j, Flat=Flat, m=m: Flat[i * m + j])
        lw.build(te.create_schedule(Grid), [Flat, Grid]).export_library(tmp_path / "lib.so")
        assert f"int64_t {names[0]}, int64_t {names[1]})" in (tmp_path / "lib.h").read_text()


def test_two_constants_of_one_shape_are_not_mixed_up():
    for swapped in (False, True):
        P, Q = te.constant(np.float32([1, 2])), te.constant(np.float32([10, 20]))
        A = te.placeholder((2,))
        C = te.compute(
            (2,),
            lambda i, P=P, Q=Q, A=A, swapped=swapped: (
                (Q if swapped else P)[i] * A[i] - (P if swapped else Q)[i]
            ),
        )
        s = te.create_schedule(C.op)
        for inputs in (s, lw.lower(s, [A, C])):
            assert lw.build(inputs, [A, C])(np.float32([2, 2])).tolist() == (
                [19, 38] if swapped else [-8, -16]
            )


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-9] + b"x" + x[-8:]]
)
def test_a_damaged_entry_is_made_again(damage):
    args = matmul(9, 10, 11)
    lw.compile(args)
    for path in entries():
        path.write_bytes(damage(path.read_bytes()))
    broken = {path: path.read_bytes() for path in entries()}
    assert_multiplies(lw.compile(args), *args)
    assert sum(path.read_bytes() != content for path, content in broken.items()) >= 3


def test_it_keeps_to_its_size_and_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", "1")
    cache.disk_cached("favourite", lambda: "kept")
    for n in range(300):
        cache.disk_cached(n, lambda: bytes(10_000))
        assert cache.disk_cached("favourite", lambda: "lost") == "kept"
    cache.disk_cached("huge", lambda: bytes(2 << 20))
    assert 1 << 19 < sum(path.stat().st_size for path in entries()) <= 1 << 20


def test_it_can_be_turned_off_and_need_not_be_writable(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", "0")
    lw.compile(chain(3)[::2])
    assert not entries()
    monkeypatch.setenv("LOOPWRIGHT_CACHE_MB", "lots")
    with pytest.raises(lw.LoopwrightError, match="LOOPWRIGHT_CACHE_MB"):
        lw.compile(chain(3)[::2])
    monkeypatch.delenv("LOOPWRIGHT_CACHE_MB")
    (tmp_path / "cache").mkdir(exist_ok=True)
    (tmp_path / "cache" / "code").write_text("a file in the folder's place")
    assert lw.compile(chain(3)[::2])(np.ones(3, "f4")).tolist() == [4] * 3


def test_another_compiler_shares_nothing(monkeypatch):
    assert cache.disk_cached("key", lambda: 1) == cache.disk_cached("key", lambda: 2) == 1
    monkeypatch.setattr(cache, "_compiler", lambda: b"another")
    assert cache.disk_cached("key", lambda: 2) == 2


def test_processes_share_it_while_it_is_being_trimmed():
    job = """if True:
        from loopwright import cache
        for n in range(500):
            value = bytes([n % 200]) * 9000
            assert cache.disk_cached(n % 200, lambda: value) == value
    """
    settings = os.environ | {"LOOPWRIGHT_CACHE_MB": "1"}
    workers = [
        subprocess.Popen([sys.executable, "-c", job], env=settings, cwd=ROOT) for _ in range(4)
    ]
    assert [worker.wait() for worker in workers] == [0] * 4
    build = "from tests.support import *; assert_multiplies(lw.compile(x := matmul(9, 9, 9)), *x)"
    python(build)
    before = entries()
    python(build)
    assert entries() == before
