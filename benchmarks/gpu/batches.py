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
_EXIT_SECONDS = 10
_LOG_CHARACTERS = 3000


async def run(outcomes, limits, options, publish):
    """Fills in `outcomes`, and calls `publish` with each that is settled.

    `limits` has the most seconds that each row may take to prepare, by name.
    """
    for first in range(0, len(outcomes), options.jobs):
        batch, now = outcomes[first : first + options.jobs], time.monotonic()
        if now >= options.end:
            return
        # A row that is slow to compile must leave the others the time for their turns.
        cutoff = options.end - min(_USUAL_TURN_SECONDS * len(batch), (options.end - now) / 3)
        async with AsyncExitStack() as stack:
            processes, waits = [], []
            for outcome in batch:
                limit = now + limits[outcome.name]
                request = [outcome.name, options.rehearse, options.rounds, min(limit, cutoff)]
                processes.append(await stack.enter_async_context(_started(outcome, request)))
                waits.append((limit, cutoff))
            await asyncio.gather(*(x.follow(*y) for x, y in zip(processes, waits, strict=True)))
            for process in processes:
                if process.outcome.state == READY and time.monotonic() < options.end:
                    await process.take_turn(options.end)
                publish(process.outcome)


@asynccontextmanager
async def _started(outcome, request):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Empty caches make the times to compile true, and the other cores are for the other rows.
        caches = "LOOPWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        settings = {name: str(Path(folder, name)) for name in caches} | {"TMPDIR": folder}
        threads = "TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"
        with (log := Path(folder, "log")).open("wb") as errors:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "benchmarks.gpu.race", json.dumps(request)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                env=os.environ | settings | dict.fromkeys(threads, "1"),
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
