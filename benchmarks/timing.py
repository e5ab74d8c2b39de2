"""Times several implementations in turn, so that all of them meet the same noise."""

import statistics
import time

_BATCH_SECONDS = 0.05


def median_seconds(contenders, rounds):
    """Maps each name in `contenders` to the median, over rounds, of the time of one call."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            wait_until_quiet()
            times[name].append(_batch(call))
    return {name: statistics.median(values) for name, values in times.items()}


def _batch(call):
    call()  # wakes the threads, and fills the caches
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _BATCH_SECONDS or calls < 2:
        call()
        calls += 1
    return elapsed / calls


def wait_until_quiet():
    """A library's threads go on spinning after its last call, some for a tenth of a second."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return
