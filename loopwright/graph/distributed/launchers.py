"""Detects the MPI launcher, and ends a job in which some rank never starts MPI.

Open MPI's launcher ends such a job itself. Hydra, the launcher of MPICH and its relatives, would
leave the other ranks waiting in MPI_Init.
"""

from __future__ import annotations

import os
import stat
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from loopwright.graph.distributed import watchdog

# Each launcher's variables for the size of the job, and for the rank. The first pair that is set
# counts, since mpiexec may start its ranks through srun. SLURM_NTASKS is not here: it is also set
# for a batch script, which runs alone.
_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("MPI_LOCALNRANKS", "PMI_ID"),
    ("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK"),
    ("FLUX_JOB_SIZE", "FLUX_TASK_RANK"),
    ("PALS_LOCAL_SIZE", "PALS_RANKID"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("PMIX_SIZE", "PMIX_RANK"),
)


class Launch(NamedTuple):
    """What a launcher such as `mpiexec` says about the job in environment variables."""

    size: int  # a lower bound on the number of ranks
    evidence: str  # the variables that say so, for error messages


def launch() -> Launch | None:
    """Reads the job from the environment. Returns None if no launcher started this process."""
    for size, rank in _VARIABLES:
        if _number(size) or _number(rank):
            found = (f"{name}={os.environ[name]}" for name in (size, rank) if name in os.environ)
            return Launch(max(_number(size), _number(rank) + 1), ", ".join(found))
    return Launch(1, "") if any(rank in os.environ for _, rank in _VARIABLES) else None


def report_failure() -> None:
    """Asks Hydra to end the job, as MPI_Abort would, from a rank that has not started MPI."""
    with suppress(OSError):
        channel = _number("PMI_FD")
        if channel and _is_hydra(os.getppid()) and stat.S_ISSOCK(os.fstat(channel).st_mode):
            os.write(channel, b"cmd=init pmi_version=1 pmi_subversion=1\n")
            os.read(channel, 1024)  # its answer, which it must be able to write
            os.write(channel, b"cmd=abort exitcode=1\n")


@contextmanager
def watching_other_ranks() -> Iterator[None]:
    """Runs the watchdog, which ends this process if another rank on this machine exits."""
    started = _number("MPI_LOCALNRANKS")
    if started < 2 or (hydra := _hydra()) is None:
        yield
        return
    command = [sys.executable, "-I", "-S", watchdog.__file__, str(hydra), str(started)]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        yield


def _hydra() -> int | None:
    """Returns Hydra's process id, if it is an ancestor. A script may stand in between."""
    with suppress(OSError):
        process = os.getppid()
        while not _is_hydra(process):
            process = watchdog.parent_of(process)
        return process
    return None


def _is_hydra(process: int) -> bool:
    return Path(f"/proc/{process}/comm").read_bytes().startswith(b"hydra_pmi_proxy")


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
