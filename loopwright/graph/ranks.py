"""The processes of one MPI job, and messages of NumPy arrays among them."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.node import Array, Type, is_float, type_of

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_LAUNCHERS = ("PMI_", "PMIX_", "OMPI_COMM_", "MV2_COMM_", "SLURM_PROCID")
_TAG = 19543  # keeps these messages apart from the program's own
_LARGEST = 1 << 30  # items in one call. Before MPI 4, a count is a C int.


class World:
    """One rank, alone."""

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

    def _next_from(self, source: int) -> Array:
        if not self._to_self:
            raise LoopwrightError(
                f"rank {self.rank} would wait for ever for a message from itself. Send it first."
            )
        return self._to_self.popleft()


class _MpiWorld(World):
    """It uses MPI's own world, since every rank would have to join in making a private copy."""

    def __init__(self, mpi: Any) -> None:
        from mpi4py.util import pkl5  # whose messages may pass 2 GiB

        super().__init__()
        self._mpi, self._world = mpi, pkl5.Intracomm(mpi.COMM_WORLD)
        self.rank, self.size = self._world.rank, self._world.size
        self._sending: list[Any] = []
        self._lock = threading.Lock()  # no two threads may test one request
        self._report, sys.excepthook = sys.excepthook, self._abort
        # Sends must end before MPI does: at exit, or in MPI_Finalize, which first frees COMM_SELF.
        atexit.register(self._finish)
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=self._finish), None)

    @property
    def _comm(self) -> Any:
        """MPI would end the process, or corrupt its own state, where this raises an error."""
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
        """It never waits for the receiver, so a ring of ranks may all send first."""
        if to == self.rank:
            super().send(x, to)
        else:
            comm, own = self._comm, x.copy()  # which MPI reads until the message has gone
            with self._lock:
                self._sending = [request for request in self._sending if not request.test()[0]]
                self._sending.append(comm.isend(own, to, _TAG))

    def _next_from(self, source: int) -> Array:
        if source == self.rank:
            return super()._next_from(source)
        message: Array = self._comm.recv(source=source, tag=_TAG)
        return message if message.flags.writeable else message.copy()

    def _agree(self, call: str) -> None:
        """All ranks raise the error, so that none is left waiting."""
        digest = zlib.crc32(call.encode())
        bounds = np.array([digest, -digest], np.int64)
        self._comm.Allreduce(self._mpi.IN_PLACE, bounds, self._mpi.MAX)
        if bounds[0] != -bounds[1]:
            calls = "".join(f"\n  rank {n}: {x}" for n, x in enumerate(self._comm.allgather(call)))
            raise LoopwrightError(f"the ranks must all make the same collective call.{calls}")

    def _finish(self, *_: object) -> None:
        while self._sending:
            self._sending.pop().wait()

    def _abort(self, *error: Any) -> None:
        """A rank that only exits would wait in MPI_Finalize, and the others would wait for it."""
        self._report(*error)
        self._sending = []
        sys.modules["mpi4py.run"].set_abort_status(1)


def _require_running(mpi: Any) -> None:
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise LoopwrightError("ranks can communicate only between MPI.Init() and MPI.Finalize().")


def _pieces(count: int, copies: int = 1) -> Iterator[slice]:
    """Parts of `count` items, of which that many `copies` fit in one call."""
    step = max(_LARGEST // copies, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _bytes(x: Array) -> Array:
    return np.ascontiguousarray(x).reshape(-1).view("u1")


@cache
def world() -> World:
    """MPI is started only in a process that a launcher started, or that has imported it."""
    if "mpi4py.MPI" not in sys.modules and not any(x.startswith(_LAUNCHERS) for x in os.environ):
        return World()
    launched = max(int(x) if x.isdigit() else 1 for x in (os.getenv(n, "") for n in _SIZES))
    try:
        import mpi4py.run  # noqa: F401
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if launched == 1:
            return World()
        raise LoopwrightError(
            f"this process is one of {launched} ranks, but cannot load mpi4py: {error}\n"
            "  Run pip install 'loopwright[mpi]'."
        ) from error
    _require_running(MPI)
    if MPI.COMM_WORLD.size == 1 < launched:
        raise LoopwrightError(
            f"mpiexec started {launched} ranks, but mpi4py sees only this one.\n"
            "  Use the mpiexec of the MPI library that mpi4py loads."
        )
    return _MpiWorld(MPI) if MPI.COMM_WORLD.size > 1 else World()
