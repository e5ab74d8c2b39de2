import os

import pytest
from hypothesis import HealthCheck, settings

# Seeded, so that a run in CI is the same every time. `make fuzz` sets FUZZ_EXAMPLES.
settings.register_profile(
    "loopwright",
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("loopwright")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test reads or writes the user's own tuning log."""
    monkeypatch.setenv("LOOPWRIGHT_CACHE_DIR", str(tmp_path / "cache"))


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a real GPU")
    parser.addoption("--no-skips", action="store_true", help="fail a skip not marked real_gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not item.config.getoption("--gpu"):
        pytest.skip("it needs a real GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _without_a_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _without_a_skip((yield), collector)


def _without_a_skip(report, node):
    """In CI, a skip means that something was not installed."""
    is_forbidden = node.config.getoption("--no-skips") and not node.get_closest_marker("real_gpu")
    if report.skipped and is_forbidden:
        report.outcome, report.longrepr = "failed", f"--no-skips forbids this: {report.longrepr}"
    return report
