"""Runs Python as two ranks on this machine."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

MPIEXEC = Path(sys.executable).with_name("mpiexec")
SECONDS = 120


def on_two_ranks(*args, hosts="127.0.0.1"):
    """The finished process. At its own time limit, mpiexec ends the ranks as well."""
    settings = {"MPIEXEC_TIMEOUT": str(SECONDS), "LOOPWRIGHT_NUM_THREADS": "1"}
    options = ["-launcher", "fork", "-hosts", hosts, "-n", "2"]
    done = subprocess.run(
        [MPIEXEC, *options, sys.executable, "-W", "error", *args],
        cwd=ROOT,
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=SECONDS + 20,
        check=False,
    )
    assert "timed out" not in (done.stdout + done.stderr).lower(), done.stdout + done.stderr
    return done


def output_of_two_ranks(*args):
    done = on_two_ranks(*args)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
