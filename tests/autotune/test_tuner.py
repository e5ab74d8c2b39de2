import json
import os
import signal

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, te
from loopwright.autotune import executor
from loopwright.autotune.machine import Machine
from loopwright.autotune.records import Log
from tests.support import assert_multiplies, matmul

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
    assert lw.compile(ARGS, log=log).get_source() == result.build().get_source()


def test_another_cpus_records_are_not_applied(tuned, tmp_path):
    rows = [json.loads(line) for line in tuned[1].read_text().splitlines()]
    foreign = (json.dumps({**row, "target": "another", "trace": []}) for row in rows)
    (tmp_path / "log").write_text("\n".join(foreign))
    assert lw.compile(ARGS, log=tmp_path / "log").get_source() == lw.compile(ARGS).get_source()


def test_a_second_run_measures_nothing_twice(tuned, tmp_path):
    log = tmp_path / "log"
    log.write_bytes(tuned[1].read_bytes())
    autotune.tune(ARGS, trials=4, log=log, progress=False)
    traces = [json.dumps(record.trace) for record in Log(log).read() if not record.is_winner]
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
    send, struck = executor._Worker.send, []

    def sabotaged(worker, *request):
        if request[0] == "check" and not struck:
            struck.append(os.kill(worker.start().pid, blow))
        send(worker, *request)

    monkeypatch.setattr(executor._Worker, "send", sabotaged)
    monkeypatch.setattr(executor, "_run_limit", lambda expected: 3)
    result = autotune.tune(ARGS, trials=3, progress=False)
    assert [cause in failure for failure in result.failures] == [True]
    assert_multiplies(result.build(), *ARGS)


def test_a_candidate_that_disagrees_with_the_reference_cannot_win(monkeypatch):
    save = executor.Case.save

    def with_one_element_off(case, path):
        save(case, path)
        with np.load(path) as saved:
            arrays = dict(saved)
        arrays["output2"][-1] += 1
        np.savez(path, **arrays)

    monkeypatch.setattr(executor.Case, "save", with_one_element_off)
    with pytest.raises(lw.LoopwrightError, match=r"wrong answer: C\[47, 69\]"):
        autotune.tune(ARGS, trials=2, progress=False)


def test_a_trace_that_does_not_build_is_reported():
    with executor.LocalExecutor(te.Program(ARGS), Machine.of("llvm"), seed=0) as local:
        (outcome,) = local.measure([[["nonsense"]]], expected=1e-3, best=1)
    assert "does not fit" in outcome.error


@pytest.mark.parametrize("budget", [{"seconds": 0}, {"trials": 1.5}, {"seconds": None}], ids=str)
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(lw.LoopwrightError, match=r"seconds|trials"):
        autotune.tune(ARGS, **budget)
