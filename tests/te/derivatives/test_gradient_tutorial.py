import re
import subprocess
import sys

from tests.support import ROOT


def test_the_tutorial_tunes_a_gradient_and_trains_with_it(tmp_path):
    command = [sys.executable, ROOT / "tutorials" / "gradient.py", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.search(r"fell from (\S+) to (\S+)", done.stdout).groups())
    assert after < before / 2
