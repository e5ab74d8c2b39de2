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
