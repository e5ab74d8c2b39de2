"""Sends NumPy arrays among the ranks of an MPI job, and raises an error where MPI would hang."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.distributed import launchers
from loopwright.graph.ir.node import Array, Type, is_float, type_of

T = TypeVar("T")

_TAG = 19543  # keeps these messages apart from the program's own
_EXIT_TAG = _TAG + 1
_PATIENCE = 1.0  # seconds between polls for exit notices
_CROSSING = 0.05  # seconds in which the exit notices of two ranks may cross
_LARGEST = 1 << 30  # items in one call. Before MPI 4, a count is a C int.


class World:
    """The ranks of a job. This base class is a job of one rank, which needs no MPI."""

    rank, size = 0, 1

    def __init__(self) -> None:
        self._to_self: deque[Array] = deque()

    def all_reduce(self, x: Array, op: str) -> Array:
        return x.copy()

    def broadcast(self, x: Array, root: int) -> Array:
        return x.copy()

    def gather(self, x: Array, root: int | None) -> Array:
        return x[None].copy()

    def send(self, x: Array, to: int) -> None:
        self._to_self.append(x.copy())

    def recv(self, wanted: Type, source: int) -> Array:
        if type_of(message := self._next_from(source)) != wanted:
            raise LoopwrightError(
                f"rank {self.rank} expected {wanted} from rank {source}, "
                f"which sent {type_of(message)}."
            )
        return message

    def leave(self) -> None:
        """Tells the other ranks that this one will communicate no more."""

    def _next_from(self, source: int) -> Array:
        if not self._to_self:
            raise LoopwrightError(
                f"rank {self.rank} would wait for ever for a message from itself. Send it first."
            )
        return self._to_self.popleft()


class _ExitNotice(NamedTuple):
    """The counts that a rank sends another as it exits, so that the other stops waiting for it."""

    collectives: int
    sent: int  # messages to the rank that gets the notice
    received: int  # messages from that rank


class _MpiWorld(World):
    """A job of several ranks. It uses COMM_WORLD, since copying that needs every rank to join."""

    def __init__(self, mpi: Any) -> None:
        from mpi4py.util import pkl5  # whose messages may pass 2 GiB

        super().__init__()
        self._mpi, self._world = mpi, pkl5.Intracomm(mpi.COMM_WORLD)
        self.rank, self.size = self._world.rank, self._world.size
        self._sending: list[tuple[Any, int, int]] = []  # request, receiver, and messages so far
        self._collectives = 0
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._gone: dict[int, _ExitNotice] = {}
        self._unfinished: list[Any] = []  # calls that were given up, with the memory they may write
        self._has_left, self._process = False, os.getpid()
        self._lock = threading.Lock()  # no two threads may test one request
        # A rank leaves before MPI ends: at exit, or in MPI_Finalize, which first frees COMM_SELF.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=self._on_finalize), None)

    @property
    def _comm(self) -> Any:
        """The communicator, if it may be used now. MPI itself would abort or corrupt its state."""
        _require_running(self._mpi)
        if self._mpi.Query_thread() < self._mpi.THREAD_MULTIPLE and not self._mpi.Is_thread_main():
            raise LoopwrightError(
                "only the thread that started MPI can communicate, as it lacks MPI_THREAD_MULTIPLE."
            )
        return self._world

    def all_reduce(self, x: Array, op: str) -> Array:
        self._agree(f"all_reduce({type_of(x)}, {op})")
        is_half = is_float(x.dtype) and x.itemsize == 2  # MPI cannot add those, nor order bools
        data = x.astype("f4" if is_half else "u1" if x.dtype == bool else x.dtype, "C").reshape(-1)
        seeks_nan = is_float(x.dtype) and op in ("max", "min")  # MPI's own may lose it
        if seeks_nan:
            data = np.append(data, np.isnan(data) * data.dtype.type(1 if op == "max" else -1))
        how = getattr(self._mpi, "SUM" if op == "mean" else op.upper())
        for piece in _pieces(data.size):
            self._comm.Allreduce(self._mpi.IN_PLACE, data[piece], how)
        if seeks_nan:
            data = np.where(data[x.size :], np.nan, data[: x.size])
        if op == "mean":
            data /= self.size
        return data.reshape(x.shape).astype(x.dtype, copy=False)

    def broadcast(self, x: Array, root: int) -> Array:
        self._agree(f"broadcast({type_of(x)}, root={root})")
        data = _bytes(result := x.copy())
        for piece in _pieces(data.size):
            self._comm.Bcast(data[piece], root)
        return result

    def gather(self, x: Array, root: int | None) -> Array:
        self._agree(f"gather({type_of(x)}, root={root})")
        result = np.zeros((self.size, *x.shape), x.dtype)
        data, rows = _bytes(x), _bytes(result).reshape(self.size, x.nbytes)
        for piece in _pieces(data.size, self.size):
            gathered = np.ascontiguousarray(rows[:, piece])  # a copy, unless the piece is all
            if root is None:
                self._comm.Allgather(data[piece], gathered)
            else:
                self._comm.Gather(data[piece], gathered if root == self.rank else None, root)
            rows[:, piece] = gathered
        return result

    def send(self, x: Array, to: int) -> None:
        """Sends without waiting for the receiver, so a ring of ranks may all send first."""
        if to == self.rank:
            super().send(x, to)
        else:
            comm, own = self._comm, x.copy()  # which MPI reads until the message has gone
            with self._lock:
                self._sending = [x for x in self._sending if not x[0].test()[0]]
                self._sent[to] += 1
                self._sending.append((comm.isend(own, to, _TAG), to, self._sent[to]))

    def leave(self) -> None:
        """Sends exit notices and pending messages. Raises if a collective call is unfinished."""
        if self._has_left or os.getpid() != self._process:  # the child of a fork is no rank
            return
        self._has_left = True
        self._receive_exit_notices()
        # MPI_Finalize may fail on a message that was never received. After a collective, every rank
        # is known to run this code, so all exchange notices. Before one, a rank might never answer.
        # Under `python -m mpi4py`, this exit may be one that aborts the job, which must not wait.
        may_abort = "mpi4py.run" in sys.modules
        all_answer = self._collectives > 0 and not (self._unfinished or may_abort)
        for other in set(range(self.size)) - {self.rank}:
            is_listening = other not in self._gone or self._gone[other].sent > self._received[other]
            if all_answer or is_listening:
                own = _ExitNotice(self._collectives, self._sent[other], self._received[other])
                self._sending.append((self._world.isend(tuple(own), other, _EXIT_TAG), other, 0))
        while self._sending:
            self._deliver(*self._sending.pop())
        time.sleep(_CROSSING)
        self._receive_exit_notices()
        while all_answer and len(self._gone) < self.size - 1:
            time.sleep(_CROSSING)
            self._receive_exit_notices()
        if self._unfinished:
            raise LoopwrightError(f"rank {self.rank} left a collective call unfinished.")

    def _deliver(self, request: Any, to: int, count: int) -> None:
        self._wait(
            lambda: request.test()[0],
            lambda rank, notice: rank == to and notice.received < count,
            "receiving a message from",
        )

    def _next_from(self, source: int) -> Array:
        if source == self.rank:
            return super()._next_from(source)
        comm = self._comm

        def arrived() -> Any:
            with self._lock:
                matched = comm.improbe(source, _TAG)
                self._received[source] += matched is not None
            return matched

        message: Array = self._wait(
            arrived,
            lambda rank, notice: rank == source and notice.sent <= self._received[source],
            "sending a message to",
        ).recv()
        return message if message.flags.writeable else message.copy()

    def _agree(self, call: str) -> None:
        """Checks that all ranks make the same call. If not, each raises, so that none hangs."""
        digest = zlib.crc32(call.encode())
        bounds = np.array([digest, -digest], np.int64)
        request = self._comm.Iallreduce(self._mpi.IN_PLACE, bounds, self._mpi.MAX)
        self._collectives += 1
        self._unfinished.append((request, bounds))
        self._wait(
            request.Test,
            lambda _, notice: notice.collectives < self._collectives,
            f"joining in {call} with",
        )
        self._unfinished.pop()
        if bounds[0] != -bounds[1]:
            calls = "".join(f"\n  rank {n}: {x}" for n, x in enumerate(self._comm.allgather(call)))
            raise LoopwrightError(f"the ranks must all make the same collective call.{calls}")

    def _wait(
        self, attempt: Callable[[], T], is_missing: Callable[[int, _ExitNotice], bool], doing: str
    ) -> T:
        """Repeats `attempt` until it succeeds, or a rank that it needs has left.

        An exit notice is acted on one poll after it arrives. That leaves its sender time to end the
        job with an exit status of its own.
        """
        due = time.monotonic() + _PATIENCE
        while not (result := attempt()):
            os.sched_yield()
            if time.monotonic() > due:
                for rank, notice in self._gone.copy().items():
                    if is_missing(rank, notice):
                        raise LoopwrightError(
                            f"rank {rank} left the job without {doing} rank {self.rank}."
                        )
                self._receive_exit_notices()
                due = time.monotonic() + _PATIENCE
        return result

    def _receive_exit_notices(self) -> None:
        status = self._mpi.Status()
        with self._lock:
            while message := self._world.improbe(self._mpi.ANY_SOURCE, _EXIT_TAG, status):
                self._gone[status.source] = _ExitNotice(*message.recv())

    def _on_finalize(self, *_: object) -> None:
        if not _left_cleanly(self):
            self._world.Abort(1)


def _require_running(mpi: Any) -> None:
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise LoopwrightError("ranks can communicate only between MPI.Init() and MPI.Finalize().")


def _pieces(count: int, copies: int = 1) -> Iterator[slice]:
    """Cuts `count` items into slices so small that `copies` of one fit in an MPI call."""
    step = max(_LARGEST // copies, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _bytes(x: Array) -> Array:
    return np.ascontiguousarray(x).reshape(-1).view("u1")


@cache
def world() -> World:
    """Returns the job. It starts MPI only under a launcher, or if the program has imported it."""
    launch = launchers.launch()
    if launch is None and "mpi4py.MPI" not in sys.modules:
        return World()
    launched, evidence = launch or (1, "")
    try:
        with launchers.watching_other_ranks():
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if launched == 1:
            return World()
        raise LoopwrightError(
            f"this process is one of {launched} ranks, but cannot load mpi4py: {error}\n"
            f"  Run pip install 'loopwright[mpi]'. The environment has {evidence}."
        ) from error
    _require_running(MPI)
    if MPI.COMM_WORLD.size == 1 < launched:
        raise LoopwrightError(
            f"this process is one of {launched} ranks, but mpi4py sees only this one.\n"
            "  Use the mpiexec of the MPI library that mpi4py loads, or give srun the --mpi= that "
            f"it needs. The environment has {evidence}."
        )
    return _MpiWorld(MPI) if MPI.COMM_WORLD.size > 1 else World()


def _left_cleanly(ranks: World) -> bool:
    try:
        ranks.leave()
    except LoopwrightError as error:
        print(f"loopwright: {error}", file=sys.stderr, flush=True)
        return False
    return True


@atexit.register  # on import, so that it runs after the program's own, which may communicate
def _at_exit() -> None:
    """Aborts the job if this rank failed. Else it and the others would wait for each other."""
    traceback = getattr(sys, "last_traceback", None)  # a debugger or pytest may also set that
    has_failed = traceback is not None and traceback.tb_frame.f_back is None
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        if has_failed:
            launchers.report_failure()
        return
    if mpi.Is_finalized() or mpi.COMM_WORLD.size == 1:
        return
    if has_failed or (world.cache_info().currsize and not _left_cleanly(world())):
        from mpi4py.run import set_abort_status

        set_abort_status(1)
