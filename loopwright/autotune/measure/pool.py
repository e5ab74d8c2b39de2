"""A pool of worker processes, for the tuner's trials and for compiling the kernels of a graph.

Each worker holds one instance of a *service* class. A request calls one of its methods, and goes to
the worker's standard input as a pickle. The answer comes back on its standard output. A
worker exits when its input closes, so none outlives a parent that is killed.

Workers are new interpreters, because `multiprocessing` would run the user's script again.
"""

from __future__ import annotations

import gc
import json
import math
import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from loopwright.autotune.formatting import error_text
from loopwright.codegen.llvm.jit import unpinned
from loopwright.files import temporary_folder

TIMED_OUT = "timed out"  # how the error of a request that ran too long begins

_ERROR_BYTES = 300  # how much of a crashed worker's last words are shown


class WorkerError(Exception):
    """A request raised an error, crashed its worker, or timed out."""


class DeadlineError(WorkerError):
    """The caller's deadline passed first, which is not the fault of the request."""


@contextmanager
def worker_pool(
    count: int, service: type, args: Sequence[object], variables: Mapping[str, str]
) -> Iterator[tuple[list[WorkerProcess], Path]]:
    """Starts workers that each serve `service(*args)`, with extra environment `variables`.

    Yields them, and a temporary folder for large inputs. Leaving the block kills them.
    """
    with temporary_folder() as folder, ExitStack() as exits:
        workers = [WorkerProcess(service, args, variables) for _ in range(count)]
        for worker in workers:
            exits.callback(worker.stop)
            worker.start()
        yield workers, folder


class WorkerProcess:
    """The parent's handle on one worker. If the worker dies, the next request starts another."""

    def __init__(self, service: type, args: Sequence[object], variables: Mapping[str, str]) -> None:
        imports = f"import {__name__} as pool, {service.__module__} as module"
        code = f"{imports}; pool.serve(module.{service.__name__})"
        self._command = [sys.executable, "-P", "-c", code, json.dumps(args)]
        paths = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[3])])
        own = {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": paths, **variables}
        self._environment = {**os.environ, **own}
        self._process: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False
        # The tuner's notes on the running process, which are reset when it stops.
        self.builds = 0
        self.slots: set[int] = set()  # the slots that hold a built candidate

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._errors = os.memfd_create("errors")  # so a killed parent leaves no file behind
            with unpinned():
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._errors,
                    env=self._environment,
                    start_new_session=True,  # Ctrl-C reaches only the parent, which stops this
                )
        return self._process

    def send(self, *request: object) -> None:
        """Sends a method's name and its arguments, and does not wait for the answer."""
        pipe = self.start().stdin
        assert pipe
        with suppress(BrokenPipeError):  # `receive` finds out why
            pipe.write(pickle.dumps(pickle.dumps(request)))  # so that a failure to load is an error
            pipe.flush()

    def receive(self, timeout: float, until: float) -> Any:
        """Waits for an answer. Kills the worker after `timeout` seconds, or at the time `until`."""
        process = self._process
        assert process and process.stdout
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        wait = max(min(timeout, until - time.monotonic()), 0)
        if not poller.poll(None if wait == math.inf else wait * 1000):
            self.stop()
            if wait < timeout:
                raise DeadlineError
            raise WorkerError(f"{TIMED_OUT}: it ran for over {timeout:.1f} s")
        try:
            error, value = pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            code = process.wait()
            start = max(os.fstat(self._errors).st_size - _ERROR_BYTES, 0)
            said = os.pread(self._errors, _ERROR_BYTES, start).decode(errors="replace").strip()
            self.stop()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise WorkerError(f"crashed: {cause}. {said}".strip()) from None
        if error:
            raise WorkerError(error)
        return value

    def call(self, timeout: float, until: float, *request: object) -> Any:
        """Sends a request, and returns its answer."""
        if self._is_cancelled or time.monotonic() > until:
            raise DeadlineError
        self.send(*request)
        return self.receive(timeout, until)

    def cancel(self) -> None:
        """Fails the call that another thread is waiting on, and every later call."""
        self._is_cancelled = True
        self.interrupt()

    def interrupt(self) -> None:
        """Fails the call that another thread is waiting on."""
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        if process := self._process:
            self._process, self.builds, self.slots = None, 0, set()
            os.close(self._errors)
            with suppress(BrokenPipeError), process:
                process.kill()


def serve(service: type) -> None:
    """Runs the main loop of a worker: it answers requests until its input closes."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing else can print into the answers
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:  # a kernel that hangs has released the GIL, so this still runs
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    instance = service(*json.loads(sys.argv[1]))
    gc.freeze()  # or each collection during a build would go through all that was imported
    while True:
        try:
            method, *args = pickle.loads(requests.get())
            answer = pickle.dumps((None, getattr(instance, method)(*args)))
        except Exception as error:
            answer = pickle.dumps((error_text(error), None))
        answers.write(answer)
        answers.flush()
