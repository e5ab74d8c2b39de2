import shutil
import subprocess
import sys

from tests.support import ROOT

TESTS = """
import pytest

def test_skipped():
    pytest.skip("missing")

@pytest.mark.real_gpu
def test_on_a_gpu():
    assert False
"""


def test_ci_fails_every_skip_but_that_of_a_test_for_a_real_gpu(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_all.py").write_text("import pytest; pytest.importorskip('missing')")
    command = [sys.executable, "-m", "pytest", "--no-skips", "--continue-on-collection-errors"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "FAILED test_some.py::test_skipped" in printed
    assert "ERROR test_all.py" in printed
    assert "1 failed, 1 skipped" in printed
