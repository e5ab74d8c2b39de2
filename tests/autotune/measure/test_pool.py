import math
from collections import Counter

import pytest

from loopwright.autotune.measure.pool import WorkerError, worker_pool


def test_a_worker_keeps_its_state_through_an_error_and_starts_afresh_after_a_crash():
    with worker_pool(1, Counter, ["aab"], {}) as ((worker,), folder):

        def call(*request):
            return worker.call(300, math.inf, *request)

        call("update", "bbb")
        with pytest.raises(WorkerError, match="TypeError"):
            call("update", 7)
        assert call("most_common", 1) == [("b", 4)]
        worker.start().kill()
        with pytest.raises(WorkerError, match="crashed: Killed"):
            call("total")
        assert call("total") == 3
        process = worker.start()
    assert process.poll() is not None
    assert not folder.exists()
