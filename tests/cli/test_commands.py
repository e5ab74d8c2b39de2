import subprocess
import sys

import pytest

import loopwright as lw
from loopwright.autotune.records import Log
from tests.driver.test_inspection import Page
from tests.support import assert_multiplies, matmul

KERNELS = """\ufefffrom loopwright import te\r
def product(size, name="C"):\r
    A, B, k = *(te.placeholder((size, size)) for _ in "AB"), te.reduce_axis((0, size))\r
    return [A, B, te.compute(A.shape, lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name=name)]\r
"""


def loopwright(folder, *words):
    command = [sys.executable, "-m", "loopwright", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "kernels.py").write_bytes(KERNELS.encode())
    words = ["kernels.py:product", "24", "name=<script>[/b]$x", "--trials=4", "--log=a.jsonl"]
    status, printed = loopwright(folder, "tune", *words, "-o", "libproduct.so")
    assert status == 0, printed
    assert "def schedule(" in printed
    return folder


def test_tune_exports_the_winner(folder):
    assert_multiplies(
        lw.runtime.load_module(folder / "libproduct.so")["product"], *matmul(24, 24, 24)
    )


def test_the_report_is_one_file_in_which_names_stay_text(folder):
    assert loopwright(folder, "report", "a.jsonl") == (0, "a.html\n")
    text = (folder / "a.html").read_text()
    page = Page(text)
    assert text.count("<svg") == 3
    assert not page.tags & {"script", "img", "link"}
    assert "<script>[/b]$x" in page.text
    assert "def schedule(" in page.text


def test_logs_are_listed_pruned_and_merged(folder):
    status, listing = loopwright(folder, "log", "list", "a.jsonl")
    assert (status, listing.splitlines()[1].split()[0]) == (0, "<script>[/b]$x")
    assert loopwright(folder, "log", "best", "a.jsonl", "-o", "best.jsonl")[0] == 0
    assert len(Log(folder / "best.jsonl").read()) == 1
    sources = (
        lw.compile(matmul(24, 24, 24), log=folder / x, strict=True).get_source()
        for x in ("a.jsonl", "best.jsonl")
    )
    assert len(set(sources)) == 1
    assert loopwright(folder, "log", "merge", "a.jsonl", "a.jsonl", "-o", "both.jsonl")[0] == 0
    assert Log(folder / "both.jsonl").read() == Log(folder / "a.jsonl").read()


def test_pruning_keeps_the_lines_that_it_cannot_read(folder):
    (folder / "mixed").write_text('{"version": 99}\n' + (folder / "a.jsonl").read_text())
    status, printed = loopwright(folder, "log", "best", "mixed", "--in-place")
    assert (status, "line 1: skipped" in printed) == (0, True)
    assert (folder / "mixed").read_text().splitlines()[:-1] == ['{"version": 99}']


def test_info_describes_the_machine(folder):
    status, printed = loopwright(folder, "info")
    assert (status, lw.target.Target().cpu.name in printed, "C compiler" in printed) == (
        0,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune kernels.py", "has no colon"),
        ("tune absent.py:f", "there is no file absent.py"),
        ("tune kernels.py:produce", "It has: product"),
        ("tune kernels.py:product", "missing 1 required"),
        ("tune kernels.py:product 2.5", "kernels.py, line 3: each extent"),
        ("tune kernels.py:product 4 --log kernels.py", "need a file each"),
        ("report a.jsonl -o a.jsonl", "is a tuning log"),
        ("report absent", "there is no log absent"),
        ("log list kernels.py", "has no tuning records"),
        ("info --target=vax", "unknown target"),
    ],
)
def test_a_failure_is_a_message_and_a_status(folder, words, message):
    status, printed = loopwright(folder, *words.split())
    assert (status, message in printed, "Traceback" in printed) == (1, True, False), printed
