"""With no room to write, there is a clear error and nothing is lost, or else no harm at all."""

import resource
import tempfile
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, ops, te
from loopwright import graph as G
from loopwright.files import write_together
from tests.support import assert_multiplies, matmul


@contextmanager
def room(size):
    """A write past `size` bytes of any file fails, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # or Python would leave half a .pyc
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {x.name: x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It has the temporary files too, so any that are left behind will show."""
    (folder := tmp_path / "disk").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(scope="module")
def module():
    X = te.placeholder((1, 256))
    return lw.compile([X, ops.dense(X, te.constant(np.ones((256, 256), "f4")))], name="f")


@pytest.mark.parametrize("size", [0, 100_000, 1 << 18])  # for no file, the code, the weights
@pytest.mark.parametrize("name", ["libf.so", "libf.a", "libf.o"])
def test_an_export_that_does_not_fit_leaves_the_old_one(module, folder, name, size):
    module.export_library(folder / name)
    before = contents(folder)
    with pytest.raises(lw.LoopwrightError, match=r"File (too large|size limit)"), room(size):
        module.export_library(folder / name)
    assert contents(folder) == before


def test_a_library_that_cannot_be_copied_names_the_folder(module, folder):
    module.export_library(folder / "libf.so")
    with pytest.raises(lw.LoopwrightError, match=rf"in {folder}: [^:]+ TMPDIR"), room(1000):
        lw.runtime.load_module(folder / "libf.so")
    assert sorted(x.name for x in folder.iterdir()) == ["libf.h", "libf.so"]


def test_with_no_usable_temporary_folder_the_error_says_so(module, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    with pytest.raises(lw.LoopwrightError, match="No usable temporary"), room(0):
        module.export_library(tmp_path / "libf.so")


def test_a_library_and_its_header_are_replaced_together_or_not_at_all(folder):
    for name in "ab":
        (folder / name).write_bytes(b"old")
    with pytest.raises(lw.LoopwrightError, match="b: File too large"), room(10):
        write_together((folder / "a", b"new", 0o666), (folder / "b", b"new" * 9, 0o666))
    assert contents(folder) == {"a": b"old", "b": b"old"}


@pytest.mark.parametrize("size", [0, 500])
def test_a_full_cache_fails_no_compilation(tmp_path, size):
    args, x = matmul(3, 4, 5 + size), G.input("x", (3,))
    with room(size):
        kernel, executable = lw.compile(args), G.Graph([x], x * 2 + size).compile()
    assert_multiplies(kernel, *args)
    assert executable.run([np.ones(3, "f4")])[0].tolist() == [2 + size] * 3
    assert all(0 < len(x) <= size for x in contents(tmp_path).values())


@pytest.mark.parametrize("has_some_room", [False, True])
def test_the_tuner_names_the_cause_and_leaves_its_log_whole(folder, has_some_room):
    args, log = matmul(8, 8, 8), folder / "log.jsonl"
    autotune.tune(args, trials=3, log=log, progress=False)
    before = log.read_bytes()
    size = len(before) + 9 if has_some_room else 0
    with pytest.raises(lw.LoopwrightError, match="File too large"), room(size):
        autotune.tune(args, trials=3, log=log, progress=False)
    assert log.read_bytes() == before
