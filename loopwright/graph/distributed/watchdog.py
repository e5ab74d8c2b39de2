"""A small program that kills a rank which waits in MPI_Init for another that has exited.

Its arguments are the launcher's process id, and how many ranks the launcher started. It stops when
its standard input closes. A thread could not do this, as mpi4py holds the GIL during the wait.
"""

import os
import select
import signal
import sys
from pathlib import Path

_SECONDS = 1


def parent_of(process: int) -> int:
    return int(_status(process)[1])


def _status(process: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat after the name: the state, the parent, and so on."""
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()


def _live_children(parent: int) -> int:
    count = 0
    for child in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
        try:
            count += _status(int(child))[0] != b"Z"
        except OSError:
            continue
    return count


def _watch(launcher: int, started: int) -> None:
    rank, before = os.getppid(), None
    while not select.select([sys.stdin], [], [], _SECONDS)[0]:
        try:
            live = _live_children(launcher)
        except OSError:
            return
        if live == before and live < started:  # or else the launcher may still be starting them
            print(
                f"loopwright: {started - live} of the {started} ranks on this machine ended before "
                "their first mpi call, so the others would wait for ever.",
                file=sys.stderr,
                flush=True,
            )
            os.kill(rank, signal.SIGKILL)
            return
        before = live


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
