import contextlib
import io
import subprocess
import sys
import warnings

import pytest

import loopwright as lw
from loopwright import cli
from loopwright.autotune.database.records import Log
from tests.driver.test_inspection import Page
from tests.support import assert_multiplies, matmul

KERNELS = """\ufefffrom loopwright import te\r
def product(size, name="C"):\r
    A, B, k = *(te.placeholder((size, size)) for _ in "AB"), te.reduce_axis((0, size))\r
    return [A, B, te.compute(A.shape, lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name=name)]\r
def forgetful():\r
    product(4)\r
"""


def loopwright(folder, *words):
    """Runs the command in this process, and gives its exit status and all that it printed."""
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(printed := io.StringIO()),
        pytest.raises(SystemExit) as stop,
    ):
        patch.chdir(folder)
        patch.setattr(sys, "argv", ["loopwright", *words])
        patch.setattr(sys, "path", [*sys.path])
        patch.setattr(warnings, "formatwarning", warnings.formatwarning)
        cli.main()
    code = stop.value.code
    return (1, printed.getvalue() + code) if isinstance(code, str) else (code, printed.getvalue())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "kernels.py").write_bytes(KERNELS.encode())
    words = ["kernels.py:product", "24", "name=<script>[/b]$x", "--trials=2", "--log=a.jsonl"]
    status, printed = loopwright(folder, "tune", *words, "-o", "libproduct.so")
    assert status == 0, printed
    assert "def schedule(" in printed
    compile(printed, "what it printed", "exec")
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
    command = [sys.executable, "-m", "loopwright", "log", "best", "mixed", "--in-place"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert done.stderr.startswith("warning: mixed, line 1: skipped, as its format version is 99")
    assert (folder / "mixed").read_text().splitlines()[:-1] == ['{"version": 99}']


def test_info_describes_the_machine(folder):
    status, printed = loopwright(folder, "info")
    assert status == 0
    assert lw.target.Target().cpu.name in printed
    assert "C compiler" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune kernels.py", "has no colon"),
        ("tune absent.py:f", "there is no file absent.py"),
        ("tune kernels.py:produce", "It has: product"),
        ("tune kernels.py:product", "missing 1 required"),
        ("tune kernels.py:product 2.5", "kernels.py, line 3: each extent"),
        ("tune kernels.py:product 4 --log kernels.py", "is not a tuning log"),
        ("tune kernels.py:product 4 --report kernels.py", "is also read"),
        ("tune kernels.py:product 4 --report a.jsonl", "is a tuning log"),
        ("tune kernels.py:product 4 -o f.so --report f.h", "is another output too"),
        ("tune kernels.py:product 4 -o f.c", "name a file such as libf.so"),
        ("tune kernels.py:product 4 -o f.so --name exp", "already defines exp"),
        ("tune kernels.py:product 4 -o f.so --cc absent", "absent"),
        ("tune kernels.py:product 4 --size n=64,128", "Repeat --size"),
        ("tune kernels.py:forgetful", "kernels.py:forgetful must return"),
        ("export kernels.py:product 4 -o f.so --log absent", "there is no log absent"),
        ("report a.jsonl -o a.jsonl", "is a tuning log"),
        ("report absent", "there is no log absent"),
        ("log list kernels.py", "has no tuning records"),
        ("info --target=vax", "unknown target"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*skipped, as it is damaged")
def test_a_failure_is_a_message_and_comes_before_any_trial(folder, words, message):
    status, printed = loopwright(folder, *words.split())
    assert (status, printed[:7], message in printed) == (1, "error: ", True), printed
    assert not Log(None).read()
