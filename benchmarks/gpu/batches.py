"""Runs each row in a process of its own. A batch compiles together, and is then timed in turn."""

import asyncio
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from benchmarks.gpu.report import FAILED, READY, UNFINISHED

_TURN_SECONDS = 40  # the most for checking and timing one row
_USUAL_TURN_SECONDS = 4
_START_SECONDS = 5  # no row is ready sooner
_EXIT_SECONDS = 10
_LOG_CHARACTERS = 3000

# Each compiler starts with an empty cache and has one core, so that their times compare.
_CACHES = "LOOPWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
_THREADS = "LOOPWRIGHT_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS"


async def run(outcomes, limits, options, publish):
    """Fills in `outcomes`, and calls `publish` with each that is settled.

    `limits` has the most seconds that each row may take to prepare, by name.
    """
    end = options.end - _EXIT_SECONDS
    for first in range(0, len(outcomes), options.jobs):
        batch, now = outcomes[first : first + options.jobs], time.monotonic()
        if end - now < _START_SECONDS:
            return
        # A row that is slow to compile must leave the others the time for their turns.
        cutoff = end - min(_USUAL_TURN_SECONDS * len(batch), (end - now) / 3)
        async with AsyncExitStack() as stack:
            processes = {}
            for outcome in batch:
                limit = now + limits[outcome.name]
                request = [outcome.name, options.rehearse, options.rounds, options.tune]
                request.append(min(limit, cutoff))
                processes[await stack.enter_async_context(_started(outcome, request))] = limit
            await asyncio.gather(*(x.follow(limit, cutoff) for x, limit in processes.items()))
            for process in processes:
                if process.outcome.state == READY and time.monotonic() < end:
                    await process.take_turn(end)
                publish(process.outcome)


@asynccontextmanager
async def _started(outcome, request):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = {name: str(Path(folder, name)) for name in _CACHES} | {"TMPDIR": folder}
        with (log := Path(folder, "log")).open("wb") as errors:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "benchmarks.gpu.race", json.dumps(request)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                env=os.environ | settings | dict.fromkeys(_THREADS, "1"),
                start_new_session=True,  # so that its own children can be ended with it
            )
        process = _Process(outcome, child, log)
        try:
            yield process
        finally:
            await process.stop()


class _Process:
    def __init__(self, outcome, child, log):
        self.outcome, self._child, self._log = outcome, child, log
        self._is_stopped = False

    async def take_turn(self, end):
        self.outcome.state = UNFINISHED
        self._child.stdin.write(b"\n")
        await self.follow(time.monotonic() + _TURN_SECONDS, end)

    async def follow(self, limit, end):
        """Until the row is ready or settled. Passing `limit` is its fault, and `end` is not."""
        outcome = self.outcome
        try:
            async with asyncio.timeout(min(limit, end) - time.monotonic()):
                while outcome.state == UNFINISHED:
                    if (answer := await self._child.stdout.readline()).endswith(b"\n"):
                        vars(outcome).update(json.loads(answer))
                    else:
                        code = await self._child.wait()
                        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                        outcome.state, outcome.cause = FAILED, f"its process ended: {how}"
        except TimeoutError:
            outcome.state = FAILED if limit < end else UNFINISHED
            outcome.cause = "it passed its deadline" if limit < end else "the run's time was up"
        if outcome.state != READY:
            await self.stop()
            if outcome.remarks:
                said = self._log.read_text(errors="replace")[-_LOG_CHARACTERS:]
                print(f"{outcome.name}:", *outcome.remarks, said, sep="\n", file=sys.stderr)

    async def stop(self):
        """It waits, as freeing a context would disturb the next row's timing."""
        if not self._is_stopped:
            self._is_stopped = True
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._child.wait(), _EXIT_SECONDS)
