import os
import time
import warnings
from functools import partial
from pathlib import Path

import pytest

from loopwright.autotune.measure import parallel


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(parallel, "thread_count", lambda: 2)
    monkeypatch.setattr(parallel, "_WORTH_STARTING", 0)


def meeting(folder, parent, act):
    """Ends only once a worker has a job too. It then gives this process's id, or does `act`."""
    if os.getpid() != parent:
        Path(folder, "met").touch()
        return act()
    deadline = time.monotonic() + 120
    while not Path(folder, "met").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return parent


def outcomes(folder, act):
    folder.mkdir(exist_ok=True)
    return dict(parallel.results([partial(meeting, folder, os.getpid(), act)] * 2))


def test_a_worker_shares_the_jobs_and_stays_for_the_next(tmp_path):
    first, second = (outcomes(tmp_path / name, os.getpid) for name in "ab")
    assert first == second and first[0] == os.getpid() != first[1]


def test_a_worker_sees_a_changed_environment(tmp_path, monkeypatch):
    for value in "ab":
        monkeypatch.setenv("LOOPWRIGHT_TEST", value)
        assert outcomes(tmp_path / value, partial(os.getenv, "LOOPWRIGHT_TEST"))[1] == value


def test_a_worker_follows_a_change_of_folder(tmp_path, monkeypatch):
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        monkeypatch.chdir(folder)
        assert outcomes(folder, os.getcwd)[1] == str(folder)


@pytest.mark.parametrize(
    "act", [partial(int, "x"), partial(os._exit, 3), partial(warnings.warn, "careful")]
)
def test_a_job_that_fails_crashes_or_warns_in_a_worker_is_done_here(tmp_path, act):
    assert outcomes(tmp_path, act) == {0: os.getpid(), 1: os.getpid()}
    assert (tmp_path / "met").exists()


def test_an_error_here_stops_the_worker_that_is_busy(tmp_path):
    jobs = [partial(meeting, tmp_path, os.getpid(), partial(time.sleep, 1000))] * 2
    results = parallel.results(jobs)
    assert next(results) == (0, os.getpid())
    with pytest.raises(KeyboardInterrupt):
        results.throw(KeyboardInterrupt())
    assert outcomes(tmp_path / "later", os.getpid)[1] != os.getpid()
