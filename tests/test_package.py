import shutil
import sys

import pytest

import loopwright as lw
from tests.support import ROOT, command, python


def test_importing_the_package_imports_no_compiler():
    loaded = python("import loopwright, sys; print(*sys.modules)").split()
    assert not {"llvmlite", "xgboost", "numpy"}.intersection(loaded)


def test_a_build_for_a_cpu_imports_no_cuda_code_generator():
    job = """
        import loopwright as lw
        A = lw.te.placeholder((3,))
        B = lw.te.compute((3,), lambda i: A[i] + 1)
        lw.build(lw.te.create_schedule(B), [A, B])
        print(*sys.modules)
    """
    assert "loopwright.codegen.cuda" not in python(job).split()


@pytest.mark.parametrize("name", lw.__all__)
def test_each_public_name_loads(name):
    value = getattr(lw, name)
    assert all(hasattr(value, inner) for inner in getattr(value, "__all__", ()))


def test_the_tutorial_runs_through_to_its_c_program():
    tutorial = ROOT / "tutorials" / "matmul.py"
    printed = command(sys.executable, tutorial, "--size", "100", "--seconds", "3")
    assert "The C program got the right product." in printed


def test_the_wheel_tunes_and_exports_away_from_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "loopwright", source / "loopwright")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    command(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source)
    shutil.rmtree(source)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    job = """
        import sys; sys.path.insert(0, "site")
        import loopwright as lw, numpy as np
        from loopwright import autotune, te
        assert "site/loopwright" in lw.__file__
        A, k = te.placeholder((40, 40)), te.reduce_axis((0, 40))
        C = te.compute((40, 40), lambda i, j: te.sum(A[i, k] * A[k, j], axis=k))
        autotune.tune([A, C], trials=2).build("square").export_library("libsquare.so")
        a, c = np.ones((2, 40, 40), np.float32)
        lw.runtime.load_module("libsquare.so")(a, c)
        print(c.min(), c.max())
    """
    assert python(job, cwd=tmp_path).split() == ["40.0", "40.0"]
    assert (tmp_path / "site" / "loopwright" / "py.typed").exists()
