"""The GPU benchmark, rehearsed."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import report


def rehearse(folder, *arguments):
    """The exit status, the cells of each row by its name, and the whole report."""
    path = folder / "report.md"
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--report", path, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    assert path.read_text() == done.stdout
    lines = (x.split("|")[1:-1] for x in done.stdout.splitlines() if x.startswith("| "))
    rows = {name.strip(): [x.strip() for x in cells] for name, *cells in lines}
    return done.returncode, rows, done.stdout


def test_rows_are_checked_and_timed(tmp_path):
    status, rows, text = rehearse(tmp_path, "matmul 1024*bfloat16", "histogram")
    _, product, histogram, mean = rows
    assert status == 0, text
    assert all(rows[product] + rows[histogram]), text
    assert float(rows[histogram][-1]) == 0 < float(rows[product][-1]) < 2**-8
    assert "2 of 2 rows" in mean


@pytest.mark.usefixtures("count")
def test_a_row_that_fails_stays_in_the_table(tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAIL", "cuLaunchKernel")
    status, rows, text = rehearse(tmp_path, "softmax")
    assert status == 1
    assert rows["softmax 8192x4096 float32"][3] == "failed"
    assert "the CUDA driver failed" in text


def test_a_mean_caps_wins_over_the_faster_peer_and_leaves_losses_as_they_are():
    def outcome(*seconds):
        times = ({"kernel": x, "call": x, "waits": False} for x in seconds)
        by_name = dict(zip(report.CONTENDERS, times, strict=True))
        return report.Outcome("row", report.MEASURED, times=by_name)

    text = report.markdown([outcome(1, 100, 200), outcome(10, 3, 1), report.Outcome("late")])
    assert text.count("**0.50**") == 2
    assert "2 of 3 rows" in text
    assert "| late |  |  |  | unfinished |" in text
