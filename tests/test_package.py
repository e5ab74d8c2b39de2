import sys
from graphlib import TopologicalSorter

import grimp
import pytest

import loopwright as lw
from tests.support import ROOT, command, python


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and for types count too."""
    graph = grimp.build_graph("loopwright", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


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
