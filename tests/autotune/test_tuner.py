import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, ops, te
from loopwright.autotune.database.recipe import Recipe
from loopwright.autotune.database.records import Log, Record, Task, TaskInfo, best_of, ranked
from loopwright.autotune.measure import executor
from loopwright.autotune.measure.pool import WorkerProcess
from loopwright.autotune.search import budget
from tests.support import ROOT, assert_multiplies, call, integers, matmul, python

ARGS = matmul(48, 50, 70)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    log = tmp_path_factory.mktemp("tuned") / "log.jsonl"
    return autotune.tune(ARGS, trials=10, log=log, progress=False), log


def test_the_result_builds_and_its_script_makes_its_schedule(tuned):
    result, _ = tuned
    assert (result.trials, result.failures) == (10, ())
    assert_multiplies(result.build(name="matmul"), *ARGS)
    names = {"te": te}
    exec(result.script(), names)
    again = names["schedule"](*ARGS)
    assert str(lw.lower(again, ARGS)) == str(lw.lower(result.schedule, result.args))


def test_a_seed_decides_what_a_random_search_tries(tmp_path):
    def tried(name, seed):
        log = tmp_path / name
        autotune.tune(ARGS, trials=2, log=log, progress=False, search="random", seed=seed)
        return {json.dumps(record.recipe.trace) for record in Log(log).read()}

    assert tried("first", 1) == tried("again", 1) != tried("other", 2)


def test_the_analytic_search_gives_a_kernel_that_is_right(tmp_path):
    result = autotune.tune(ARGS, trials=3, log=tmp_path / "log", progress=False, search="analytic")
    assert (result.trials, result.failures) == (3, ())
    assert_multiplies(result.build(), *ARGS)


def test_compile_uses_the_winner_in_the_log(tuned):
    result, log = tuned
    module = lw.compile(ARGS, log=log, strict=True)
    assert (module.origin, module.get_source()) == ("record", result.build().get_source())
    assert module.script() == result.script()


def test_without_a_record_the_model_picks_unless_that_is_ruled_out(tuned):
    assert lw.compile(ARGS, log=tuned[1], threads=77).origin == "model"
    with pytest.raises(lw.LoopwrightError, match=r"no record .* 77 threads.\n  It has some for"):
        lw.compile(ARGS, log=tuned[1], threads=77, strict=True)


def test_another_cpus_records_are_not_applied(tuned, tmp_path):
    rows = [json.loads(line) for line in tuned[1].read_text().splitlines()]
    foreign = (json.dumps({**row, "target": "another", "trace": []}) for row in rows)
    (tmp_path / "log").write_text("\n".join(foreign))
    assert lw.compile(ARGS, log=tmp_path / "log").get_source() == lw.compile(ARGS).get_source()


def test_a_second_run_measures_nothing_twice(tuned, tmp_path):
    log = tmp_path / "log"
    log.write_bytes(tuned[1].read_bytes())
    autotune.tune(ARGS, trials=2, log=log, progress=False)
    traces = [json.dumps(record.recipe.trace) for record in Log(log).read() if not record.is_winner]
    assert len(set(traces)) == len(traces) == 12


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


def test_a_budget_that_is_too_short_takes_one_trial_and_the_bar_shows_it(capsys, monkeypatch):
    monkeypatch.setattr(budget, "_GRACE", 600)  # or a busy machine might finish no trial
    assert autotune.tune(ARGS, seconds=1e-3).trials == 1
    assert re.search(r"1 trial, best [\d.]+ .s, [\d.]+ GFLOPS", capsys.readouterr().err)


def test_a_worker_that_dies_or_hangs_costs_one_trial(monkeypatch):
    send, blows = WorkerProcess.send, [signal.SIGSTOP, signal.SIGKILL]

    def sabotaged(worker, *request):
        if request[0] == "run" and blows:
            os.kill(worker.start().pid, blows.pop())
        send(worker, *request)

    monkeypatch.setattr(WorkerProcess, "send", sabotaged)
    monkeypatch.setattr(executor, "_run_limit", lambda *_: 2)
    result = autotune.tune(ARGS, seconds=None, trials=3, progress=False)
    assert [failure.partition(":")[0] for failure in result.failures] == ["crashed", "timed out"]
    assert result.trials == 3
    assert_multiplies(result.build(), *ARGS)


@pytest.mark.parametrize("stuck", ["prepare", "build", "run"])
def test_a_first_trial_that_outlasts_the_budget_leaves_the_models_pick(
    stuck, monkeypatch, tmp_path
):
    send, log = WorkerProcess.send, tmp_path / "log"
    monkeypatch.setattr(WorkerProcess, "send", lambda own, *x: x[0] == stuck or send(own, *x))
    monkeypatch.setattr(budget, "_GRACE", 2 if stuck == "run" else 0.5)
    with pytest.warns(UserWarning, match="no trial of C finished within seconds=0.1"):
        result = autotune.tune(ARGS, seconds=0.1, log=log, progress=False)
    assert (result.summary, Log(log).read()) == ("not measured; 0 trials", [])
    assert result.script() == lw.compile(ARGS).script()
    assert_multiplies(result.build(), *ARGS)


def test_a_trial_keeps_its_checked_run_if_the_deadline_cuts_its_timing_short(monkeypatch):
    call = WorkerProcess.call

    def late(worker, timeout, until, *request):
        return call(worker, timeout, 0 if request[0] == "score" else until, *request)

    monkeypatch.setattr(WorkerProcess, "call", late)
    result = autotune.tune(ARGS, seconds=None, trials=1, progress=False)
    assert (result.trials, result.failures) == (1, ()) and result.seconds > 0


def test_with_no_sizes_listed_it_tunes_where_the_model_would_pick(tmp_path):
    X, log = te.placeholder((te.var("rows"), te.var("columns"))), tmp_path / "log"
    args, x = [X, ops.relu(X)], integers(7, 9)
    with pytest.raises(lw.LoopwrightError, match=r"sizes=\{columns:"):
        autotune.tune(args, log=log, sizes={"rows": 4})
    result = autotune.tune(args, trials=1, log=log, progress=False)
    assert list(result.sizes.values()) == [1024, 1024]
    np.testing.assert_array_equal(lw.compile(args, log=log, strict=True)(x), np.maximum(x, 0))


def test_listed_sizes_each_get_a_schedule_and_one_kernel_serves_all(tmp_path):
    X, weights = te.placeholder((te.var("rows"), 40)), integers(24, 40)
    args, log = [X, ops.dense(X, te.constant(weights))], tmp_path / "log"
    result = autotune.tune(args, trials=2, log=log, sizes={"rows": [1, 3000]}, progress=False)
    assert [list(part.sizes.values()) for part in result.parts] == [[1], [3000]]
    assert "log(" in str(result.lower())
    for kernel in (result.build(), lw.compile(args, log=log, strict=True)):
        for x in (integers(rows, 40) for rows in (0, 1, 7, 500)):
            np.testing.assert_array_equal(
                call(kernel, args, x, shapes=[(len(x), 24)]), x @ weights.T
            )


def test_a_shared_budget_goes_mostly_to_the_task_that_takes_the_time():
    small, large = autotune.tune_all(
        [matmul(8, 8, 8), matmul(256, 256, 256)], trials=5, progress=False
    )
    assert small.trials + large.trials == 5
    assert 0 < small.trials < large.trials


def test_inputs_are_given_where_indices_come_from_data():
    X, Where = te.placeholder((9,), name="X"), te.placeholder((50,), "int32")
    args = [X, Where, te.compute((50,), lambda i: X[Where[i] - 100])]
    with pytest.raises(lw.LoopwrightError, match="out of range"):
        autotune.tune(args, trials=1, progress=False)
    inputs = {Where: np.arange(50) % 9 + 100}
    assert not autotune.tune(args, trials=1, inputs=inputs, progress=False).failures


def test_winograd_is_tried_and_applied_only_when_asked_for(tmp_path):
    X, log = te.placeholder((1, 16, 8, 8), name="X"), tmp_path / "log"
    args = [X, ops.conv(X, te.constant(integers(16, 16, 3, 3)), padding=1)]
    autotune.tune(args, trials=3, log=log, exact=False, progress=False)
    # Only a rewrite is left that works, so it wins however this machine times it.
    Log(log).rewrite(lambda records: [x for x in records if x.recipe.winograd][:1])
    assert lw.compile(args, log=log).origin == "model"
    rewritten = lw.compile(args, log=log, exact=False).get_source()
    result = autotune.tune(args, seconds=1e-3, log=log, exact=False, progress=False)
    assert (result.rewrite[:8], result.args) == ("Winograd", args)
    exec(result.script(), names := {})
    assert lw.build(names["schedule"](*args), args).get_source() == rewritten

    before = len(Log(log).read())
    result = autotune.tune(args, trials=3, log=log, progress=False)
    assert not any(x.recipe.winograd for x in Log(log).read()[before:])
    x = np.ones(X.shape, "f4")
    x[0, 0, 3, 3] = np.inf
    is_spoiled = ~np.isfinite(result.build()(x)).all((0, 1))
    assert is_spoiled.sum() == is_spoiled[2:5, 2:5].sum() == 9


SCRIPT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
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
        while not log.path.exists() or log.path.read_text().count("\n") < 1:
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
    assert log.read()


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_two_tuners_share_a_log(tmp_path):
    script = SCRIPT.replace("seconds=100", "trials=2")
    command = [sys.executable, "-c", script, tmp_path / "log"]
    tuners = [subprocess.Popen(command, cwd=ROOT) for _ in range(2)]
    assert [tuner.wait() for tuner in tuners] == [0, 0]
    assert sum(not record.is_winner for record in Log(tmp_path / "log").read()) == 4


@pytest.mark.parametrize("budget", [{"seconds": 0}, {"trials": 1.5}, {"seconds": None}], ids=str)
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(lw.LoopwrightError, match=r"seconds|trials"):
        autotune.tune(ARGS, **budget)


def test_a_winner_outranks_only_what_could_enter_its_finals(tmp_path):
    log, task = Log(tmp_path / "log.jsonl"), Task("workload", "llvm", 1)

    def best_after(tile, seconds, exact):
        log.append(Record(task, TaskInfo("C", 1, 1), Recipe([], tile), seconds).as_winner(exact))
        bests = [
            [ranked(records, task, x)[0].seconds for x in (False, True)]
            for records in (log.read(), best_of(log.read()))
        ]
        assert bests[0] == bests[1]
        return bests[0]

    assert best_after(0, 1.0, False) == [1, 1]
    assert best_after(4, 2.0, False) == [2, 1]
    assert best_after(0, 3.0, True) == [2, 3]
    assert best_after(0, 1.5, True) == [1.5, 1.5]
    assert best_after(0, 4.0, False) == [4, 4]


def test_a_file_that_is_no_log_is_left_as_it_is(tmp_path):
    (table := tmp_path / "results.csv").write_text("size,seconds\n" * 40)
    with pytest.raises(lw.LoopwrightError, match="is not a tuning log"):
        autotune.tune(ARGS, log=table)
    assert (table.read_text(), list(tmp_path.iterdir())) == ("size,seconds\n" * 40, [table])
    with pytest.warns(UserWarning, match="line 1: .* lines 2, 3, 4, 5, 6 and 34 more") as caught:
        assert Log(table).read() == []
    assert len(caught) == 1


def test_a_list_of_tensors_is_not_taken_for_a_list_of_tasks():
    with pytest.raises(lw.LoopwrightError, match="a list of argument lists"):
        autotune.tune_all(ARGS)


def test_compiling_imports_nothing_that_only_tuning_needs():
    loaded = python("import loopwright as lw; lw.compile; print(*sys.modules)").split()
    assert not {"loopwright.autotune.measure.cluster", "rich", "xgboost", "matplotlib"} & set(
        loaded
    )
