"""The tests here run on the stand-in driver or, with `--gpu`, on this machine's own."""

import faulthandler
import gc
import os
import sys

import pytest

import loopwright as lw
from tests.cuda import stand_in


@pytest.fixture(scope="session")
def installed(request, tmp_path_factory):
    if request.config.getoption("--gpu"):
        return None
    folder = tmp_path_factory.mktemp("stand-in")
    environment = stand_in.build(folder)
    return stand_in.load(folder), environment


@pytest.fixture(autouse=True)
def driver(installed, monkeypatch):
    """The stand-in library, or None."""
    library, environment = installed or (None, {})
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if library:
        monkeypatch.setattr(sys, "path", [environment["STAND_IN_FOLDER"], *sys.path])  # for workers
        # The stand-in runs a C++ compiler at a kernel's first launch. That is not a hang.
        monkeypatch.setattr("loopwright.autotune.measure.executor._run_limit", lambda *_: 120)
    yield library
    if library:
        monkeypatch.delenv("STAND_IN_FAIL", raising=False)
        library.stand_in_recover()


@pytest.fixture(autouse=True)
def expendable_worker(request):
    """On a GPU, a kernel that hangs or faults ends its worker, and the rest go on in a new one."""
    if not (request.config.getoption("--gpu") and "PYTEST_XDIST_WORKER" in os.environ):
        yield
        return
    faulthandler.dump_traceback_later(180, exit=True, file=sys.__stderr__)
    yield
    try:
        lw.cuda().sync()
    except lw.LoopwrightError:
        if lw.cuda().exist:  # the context is ruined
            os._exit(1)
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def count(driver):
    """What the stand-in has counted. A test that asks for this cannot run on a real GPU."""
    if not driver:
        pytest.skip("it needs the stand-in driver")

    def counted(what):
        gc.collect()
        return driver.stand_in_count(what.encode())

    return counted
