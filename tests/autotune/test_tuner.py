import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, ops, te
from loopwright.autotune import executor
from loopwright.autotune.process import WorkerProcess
from loopwright.autotune.recipe import Recipe
from loopwright.autotune.records import About, Log, Record, Task, ranked
from tests.support import ROOT, assert_multiplies, call, integers, matmul

ARGS = matmul(48, 50, 70)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    log = tmp_path_factory.mktemp("tuned") / "log.jsonl"
    return autotune.tune(ARGS, trials=14, log=log, progress=False), log


def test_the_result_builds_and_its_script_makes_its_schedule(tuned):
    result, _ = tuned
    assert (result.trials, result.failures) == (14, ())
    assert_multiplies(result.build(name="matmul"), *ARGS)
    names = {"te": te}
    exec(result.script(), names)
    again = names["schedule"](*ARGS)
    assert str(lw.lower(again, ARGS)) == str(lw.lower(result.schedule, result.args))


def test_compile_uses_the_winner_in_the_log(tuned):
    result, log = tuned
    module = lw.compile(ARGS, log=log, strict=True)
    assert (module.origin, module.get_source()) == ("record", result.build().get_source())


def test_without_a_record_the_model_picks_unless_that_is_ruled_out(tuned):
    assert lw.compile(ARGS, log=tuned[1], threads=77).origin == "model"
    with pytest.raises(lw.LoopwrightError, match=r"no record of this program .* 77 threads"):
        lw.compile(ARGS, log=tuned[1], threads=77, strict=True)


def test_another_cpus_records_are_not_applied(tuned, tmp_path):
    rows = [json.loads(line) for line in tuned[1].read_text().splitlines()]
    foreign = (json.dumps({**row, "target": "another", "trace": []}) for row in rows)
    (tmp_path / "log").write_text("\n".join(foreign))
    assert lw.compile(ARGS, log=tmp_path / "log").get_source() == lw.compile(ARGS).get_source()


def test_a_second_run_measures_nothing_twice(tuned, tmp_path):
    log = tmp_path / "log"
    log.write_bytes(tuned[1].read_bytes())
    autotune.tune(ARGS, trials=4, log=log, progress=False)
    traces = [json.dumps(record.recipe.trace) for record in Log(log).read() if not record.is_winner]
    assert len(set(traces)) == len(traces) == 18


def test_a_log_as_windows_saves_it_reads_the_same(tuned, tmp_path):
    text = tuned[1].read_text()
    (tmp_path / "log").write_bytes(("\ufeff" + text.replace("\n", "\r\n\r\n")).encode())
    assert Log(tmp_path / "log").read() == Log(tuned[1]).read()


def test_a_torn_line_is_named_and_costs_only_itself(tuned, tmp_path):
    records = Log(tuned[1]).read()
    log = Log(tmp_path / "log")
    log.path.write_bytes(tuned[1].read_bytes()[:-40])
    log.append(records[0])
    with pytest.warns(UserWarning, match=f"line {len(records)}: skipped, as it is damaged"):
        assert log.read() == [*records[:-1], records[0]]


def test_the_progress_bar_shows_the_best_speed(capsys):
    autotune.tune(ARGS, trials=1)
    assert "GFLOPS" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("blow", "cause"), [(signal.SIGKILL, "crashed"), (signal.SIGSTOP, "timed out")]
)
def test_a_worker_that_dies_or_hangs_costs_one_trial(blow, cause, monkeypatch):
    send, struck = WorkerProcess.send, []

    def sabotaged(worker, *request):
        if request[0] == "run" and not struck:
            struck.append(os.kill(worker.start().pid, blow))
        send(worker, *request)

    monkeypatch.setattr(WorkerProcess, "send", sabotaged)
    monkeypatch.setattr(executor, "_run_limit", lambda *_: 3)
    result = autotune.tune(ARGS, trials=3, progress=False)
    assert [cause in failure for failure in result.failures] == [True]
    assert_multiplies(result.build(), *ARGS)


def test_listed_sizes_each_get_a_schedule_and_one_kernel_serves_all(tmp_path):
    X, weights = te.placeholder((te.var("rows"), 40)), integers(24, 40)
    args, log = [X, ops.dense(X, te.constant(weights))], tmp_path / "log"
    with pytest.raises(lw.LoopwrightError, match=r"sizes=\{rows:"):
        autotune.tune(args, log=log)
    result = autotune.tune(args, trials=4, log=log, sizes={"rows": [1, 3000]}, progress=False)
    assert [list(part.sizes.values()) for part in result.parts] == [[1], [3000]]
    assert "log(" in str(result.lower())
    for kernel in (result.build(), lw.compile(args, log=log, strict=True)):
        for x in (integers(rows, 40) for rows in (0, 1, 7, 500)):
            np.testing.assert_array_equal(
                call(kernel, args, x, shapes=[(len(x), 24)]), x @ weights.T
            )


def test_a_shared_budget_goes_mostly_to_the_task_that_takes_the_time():
    small, large = autotune.tune_all(
        [matmul(8, 8, 8), matmul(256, 256, 256)], trials=14, progress=False
    )
    assert small.trials + large.trials == 14
    assert 0 < small.trials < large.trials


def test_inputs_are_given_where_indices_come_from_data():
    X, Where = te.placeholder((9,), name="X"), te.placeholder((50,), "int32")
    args = [X, Where, te.compute((50,), lambda i: X[Where[i] - 100])]
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        autotune.tune(args, trials=1, progress=False)
    inputs = {Where: np.arange(50) % 9 + 100}
    assert not autotune.tune(args, trials=1, inputs=inputs, progress=False).failures


def test_the_result_says_when_winograd_won_and_exact_turns_it_off(tmp_path):
    X, log = te.placeholder((1, 32, 16, 16), name="X"), tmp_path / "log"
    args = [X, ops.conv(X, te.constant(integers(32, 32, 3, 3)), padding=1)]
    autotune.tune(args, trials=3, log=log, progress=False)
    # Only a rewrite is left that works, so it wins however this machine times it.
    Log(log).rewrite(lambda records: [x for x in records if x.recipe.winograd][:1])
    rewritten = lw.compile(args, log=log).get_source()
    assert rewritten != lw.compile(args, log=log, exact=True).get_source()
    result = autotune.tune(args, seconds=1e-3, log=log, progress=False)
    assert (result.rewrite[:8], result.args) == ("Winograd", args)
    exec(result.script(), names := {})
    assert lw.build(names["schedule"](*args), args).get_source() == rewritten
    assert autotune.tune(args, trials=1, log=log, exact=True, progress=False).rewrite is None


SCRIPT = """
import sys
from loopwright import autotune
from tests.support import matmul
autotune.tune(matmul(48, 50, 70), seconds=100, log=sys.argv[1], progress=False)
"""


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_a_tuner_that_is_stopped_keeps_its_trials_and_leaves_no_worker(blow, tmp_path):
    log = Log(tmp_path / "log")
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, log.path], cwd=ROOT, stderr=subprocess.DEVNULL
    ) as tuner:
        while not log.path.exists() or log.path.read_text().count("\n") < 3:
            assert tuner.poll() is None
            time.sleep(0.05)
        workers = Path(f"/proc/{tuner.pid}/task/{tuner.pid}/children").read_text().split()
        tuner.send_signal(blow)
    assert workers
    for _ in range(200):
        if not any(map(is_running, workers)):
            break
        time.sleep(0.05)
    assert not any(map(is_running, workers))
    assert len(log.read()) >= 3


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_two_tuners_share_a_log(tmp_path):
    script = SCRIPT.replace("seconds=100", "trials=4")
    command = [sys.executable, "-c", script, tmp_path / "log"]
    tuners = [subprocess.Popen(command, cwd=ROOT) for _ in range(2)]
    assert [tuner.wait() for tuner in tuners] == [0, 0]
    assert sum(not record.is_winner for record in Log(tmp_path / "log").read()) == 8


@pytest.mark.parametrize("budget", [{"seconds": 0}, {"trials": 1.5}, {"seconds": None}], ids=str)
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(lw.LoopwrightError, match=r"seconds|trials"):
        autotune.tune(ARGS, **budget)


def test_an_exact_winner_does_not_displace_a_faster_rewrite(tmp_path):
    log, task = Log(tmp_path / "log.jsonl"), Task("workload", "llvm", 1)
    fast, exact = (
        Record(task, About("C", 1, 1), Recipe([], tile), seconds, is_winner=True)
        for tile, seconds in ((4, 1.0), (0, 2.0))
    )
    log.append(fast)
    with log.keeping_rewrites(True):
        log.append(exact)
    assert [ranked(log.read(), task, x)[0].seconds for x in (False, True)] == [1, 2]
