"""No rank acts as if it were alone in a job of several, or waits for one that has gone."""

import os
import sys
from types import SimpleNamespace

import pytest

import loopwright as lw
from loopwright.graph.distributed import ranks
from tests.ranks import on_two_ranks, output_of_two_ranks

BATCH_SCRIPT = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_NUM_TASKS": "4"}
UNCONNECTED = SimpleNamespace(
    COMM_WORLD=SimpleNamespace(size=1), Is_initialized=lambda: True, Is_finalized=lambda: False
)


@pytest.fixture(params=[None, SimpleNamespace(MPI=UNCONNECTED)], ids=["missing", "unconnected"])
def world_under(request, monkeypatch):
    """With no mpi4py, and with one that knows nothing of the launcher."""
    monkeypatch.setitem(sys.modules, "mpi4py", request.param)

    def world(variables):
        monkeypatch.setattr(os, "environ", dict(variables))
        return ranks.world.__wrapped__()

    return world


@pytest.mark.parametrize(
    "variables",
    [
        SRUN,
        SRUN | {"SLURM_PROCID": "1"},
        {"SLURM_PROCID": "3"},
        {"PMI_SIZE": "4"},
        {"OMPI_COMM_WORLD_SIZE": "4"},
        BATCH_SCRIPT | {"PMIX_RANK": "3"},
    ],
)
def test_one_of_several_processes_does_not_take_itself_for_the_job(world_under, variables):
    with pytest.raises(lw.LoopwrightError, match=rf"(?s)one of 4 ranks.*{[*variables][-1]}="):
        world_under(variables)


@pytest.mark.parametrize("variables", [{}, BATCH_SCRIPT, SRUN | {"PMI_SIZE": "1"}])
def test_a_process_that_is_alone_is_one_rank(world_under, variables):
    assert world_under(variables).size == 1


def job(on_rank_1, on_rank_0):
    return "\n".join(
        [
            "import atexit, os, sys, time, numpy as np",
            "from loopwright.graph import collectives as C",
            f"if os.environ['PMI_RANK'] == '1': {on_rank_1}",
            f"else: {on_rank_0}",
        ]
    )


REDUCE, LARGE = "C.all_reduce(1.0)", "np.ones(1 << 20)"
CATCHING = f"exec('try: {REDUCE}\\nexcept Exception: pass')"


@pytest.mark.parametrize(
    ("on_rank_1", "on_rank_0", "message"),
    [
        ("C.rank(); 1 / 0", REDUCE, "ZeroDivisionError"),
        ("open('absent.npy')", REDUCE, "FileNotFoundError"),
        ("C.rank(); sys.exit('no data')", REDUCE, "rank 1 left the job without joining in"),
        ("sys.exit('no data')", REDUCE, "ended before their first mpi call"),
        (f"{REDUCE}; sys.exit()", f"{REDUCE}; {CATCHING}", "left a collective call unfinished"),
        (
            "C.send(2.0, 0); sys.exit('no data')",
            "C.rank(); time.sleep(0.2); assert C.recv(0.0, 1) == 2; C.recv(0.0, 1)",
            "rank 1 left the job without sending a message to rank 0",
        ),
    ],
)
def test_a_rank_that_goes_early_ends_the_job(on_rank_1, on_rank_0, message):
    done = on_two_ranks("-c", job(on_rank_1, on_rank_0))
    assert done.returncode != 0
    assert message in done.stderr


def test_a_message_that_is_never_received_does_not_keep_the_job_waiting():
    """Whether MPI can buffer it depends on the transport."""
    done = on_two_ranks("-c", job("C.rank()", f"C.send({LARGE}, 1)"))
    assert done.returncode == 0 or "rank 1 left the job without receiving" in done.stderr


def test_a_rank_that_fails_before_its_first_call_ends_those_of_other_machines():
    """The launcher takes two names of this machine for two machines."""
    done = on_two_ranks("-c", job("open('absent.npy')", REDUCE), hosts="127.0.0.1,localhost")
    assert done.returncode != 0
    assert "FileNotFoundError" in done.stderr


def test_a_rank_may_finish_long_before_another_and_communicate_as_it_exits():
    early = f"atexit.register(lambda: C.send({LARGE}, 0)); C.send({LARGE}, 0)"
    late = f"C.rank(); time.sleep(2.5); print(C.recv({LARGE}, 1).sum() + C.recv({LARGE}, 1).sum())"
    assert output_of_two_ranks("-c", job(early, late)) == f"{2.0 * 2**20}\n"


def test_ranks_that_leave_at_once_leave_no_message_behind():
    """Rank 1 is held up after it has looked for exit notices, and before it sends its own."""
    program = """
import time, numpy as np
from mpi4py import MPI
from loopwright.graph import collectives as C
from loopwright.graph.distributed.ranks import world

C.all_reduce(np.ones(2))
if C.rank() == 1:
    looks, receive = iter([lambda: time.sleep(1)]), world()._receive_exit_notices
    world()._receive_exit_notices = lambda: next(looks, receive)()
MPI.Finalize()
print("finalized")
"""
    assert output_of_two_ranks("-c", program).count("finalized") == 2
