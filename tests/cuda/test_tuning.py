import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, te
from tests.cuda.support import BX, TX, call
from tests.support import integers, matmul


@pytest.mark.smoke
def test_the_tuner_finds_a_schedule_that_only_this_gpu_gets(tmp_path):
    args, log = matmul(24, 20, 40), tmp_path / "log.jsonl"
    result = autotune.tune(args, "cuda", seconds=None, trials=4, log=log, progress=False)
    assert (result.trials, result.failures) == (4, ())
    assert "te.thread_axis" in result.script()
    kernel, a, b = lw.compile(args, "cuda", log=log), integers(24, 20), integers(20, 40)
    assert kernel.origin == "record"
    np.testing.assert_array_equal(call(kernel, args, a, b), a @ b)
    kernel.export_library(tmp_path / "libtuned.so")
    np.testing.assert_array_equal(lw.runtime.load_module(tmp_path / "libtuned.so")(a, b), a @ b)
    other = "sm_80" if kernel.target.gpu.arch != 80 else "sm_90"
    assert {lw.compile(args, x, log=log).origin for x in ("llvm", f"cuda -arch={other}")} == {
        "model"
    }
    with pytest.raises(lw.LoopwrightError, match=f"cannot tune for {other}"):
        autotune.tune(args, f"cuda -arch={other}")
    result.report(tmp_path / "report.html")
    assert "threadIdx.x" in (tmp_path / "report.html").read_text()


def test_making_a_context_is_not_part_of_a_trials_time(count, monkeypatch):
    monkeypatch.setenv("STAND_IN_CONTEXT_SECONDS", "7")
    monkeypatch.setattr("loopwright.autotune.measure.executor._run_limit", lambda *_: 6)
    monkeypatch.setattr("loopwright.autotune.measure.executor._MOST_WORKERS", 1)
    A = te.placeholder((64,), name="A")
    args = [A, te.compute((64,), lambda i: A[i] * 2)]
    call(lw.compile(args, "cuda"), args, integers(64))  # so that the stand-in has built it
    result = autotune.tune(args, "cuda", seconds=None, trials=1, progress=False)
    assert (result.trials, result.failures) == (1, ())


@autotune.template("sums of rows")
def sums_of_rows():
    A, k = te.placeholder((16, 128, 1024), name="A"), te.reduce_axis((0, 16), name="k")
    B = te.compute((128, 1024), lambda i, j: te.sum(A[k, i, j], axis=k), name="B")
    config, s = autotune.get_config(), te.create_schedule(B.op)
    config.define_knob("rows", [4, 128])
    block, row = s[B].split(B.op.axis[0], config["rows"].val)
    s[B].reorder(B.op.axis[1], k, row)
    s[B].bind(block, BX)
    s[B].bind(B.op.axis[1], TX)
    s[B].unroll(row)
    return s, [A, B]


def test_a_candidate_that_spills_is_dropped_before_it_runs():
    result = autotune.tune(sums_of_rows.task(), "cuda", seconds=None, trials=2, progress=False)
    assert result.config == {"rows": "4"}
    (failure,) = result.failures
    assert failure.startswith("did not build: its registers do not fit")


def test_tuning_at_two_sizes_gives_one_function_that_picks_its_kernels():
    A = te.placeholder((n := te.var("n"),), name="A")
    args = [A, te.compute((n,), lambda i: A[i] * 2)]
    options = {"seconds": None, "trials": 2, "progress": False, "sizes": {n: [8, 2000]}}
    kernel = autotune.tune(args, "cuda", **options).build()
    assert len(kernel.imported_modules[0].usage) == 2
    for a in (integers(5), integers(3000)):
        np.testing.assert_array_equal(call(kernel, args, a, shapes=[a.shape]), a * 2)
