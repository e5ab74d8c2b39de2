"""Tuning on a real Dask scheduler and workers, all on 127.0.0.1."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
from distributed import Client, Security

import loopwright as lw
from loopwright import autotune
from tests.support import ROOT, assert_multiplies, command, matmul

# Dask's own objects warn as they are collected.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

ARGS = matmul(8, 12, 16)


class Cluster:
    def __init__(self, folder, flags):
        self.folder, self.flags, self.processes = folder, flags, []

    def start(self, role, *words, **settings):
        common = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
        program = [sys.executable, "-m", f"distributed.cli.dask_{role}", *common.split()]
        program += ["--scheduler-file", "scheduler.json", *self.flags, *words]
        env = os.environ | settings
        process = subprocess.Popen(program, env=env, cwd=self.folder, stderr=subprocess.DEVNULL)
        self.processes.append(process)
        return process

    def add_worker(self, machine, *words, threads=1):
        settings = {
            "LOOPWRIGHT_MACHINE": f"{self.folder.name}{machine}",
            "LOOPWRIGHT_NUM_THREADS": str(threads),
        }
        return self.start("worker", "--no-nanny", "--nthreads", "1", *words, **settings)


@contextmanager
def running(folder, flags=(), **options):
    """Gives a cluster that has a scheduler, and a client of it."""
    cluster, listing = Cluster(folder, flags), folder / "scheduler.json"
    try:
        cluster.start("scheduler", "--port", "0")
        with Client(scheduler_file=listing, timeout=60, set_as_default=False, **options) as client:
            yield cluster, client
    finally:
        for process in reversed(cluster.processes):
            process.kill()
            process.wait()


def runners(client):
    """How many runs each worker is serving."""

    def count():
        from loopwright.autotune.measure import remote_runner

        return len(remote_runner._runners)

    return client.run(count, on_error="ignore")


def logged(log):
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def when(condition, action):
    def watch():
        while not condition():
            time.sleep(0.02)
        action()

    (thread := threading.Thread(target=watch, daemon=True)).start()
    return thread


def test_each_machine_has_one_runner_and_a_lost_one_loses_no_trial(tmp_path):
    log, seen = tmp_path / "log.jsonl", []
    with running(tmp_path) as (cluster, client):
        workers = [cluster.add_worker(machine) for machine in "aab"]
        client.wait_for_workers(3, timeout=60)
        pids = client.run(os.getpid)

        def kill_a_runner():
            serving = runners(client)
            seen.extend([sum(serving.values()), logged(log)])
            victim = next(pids[address] for address, count in serving.items() if count)
            next(worker for worker in workers if worker.pid == victim).kill()

        watcher = when(lambda: len(logged(log)) >= 2, kill_a_runner)
        result = autotune.tune(
            ARGS, seconds=None, trials=14, log=log, progress=False, cluster=client
        )
        watcher.join(1)
        assert seen[0] == 2
        assert (result.trials, result.failures) == (14, ())
        assert logged(log)[: len(seen[1])] == seen[1]
        assert sum(not record["winner"] for record in logged(log)) == 14
        assert set(runners(client).values()) == {0}
    assert_multiplies(result.build(), *ARGS)
    assert lw.compile(ARGS, log=log, threads=1).origin == "record"


def test_a_worker_that_comes_back_is_used_again_and_losing_all_keeps_the_log(tmp_path, monkeypatch):
    log, before = tmp_path / "log.jsonl", []
    with socket.create_server(("127.0.0.1", 0)) as free:
        fixed = ("--worker-port", str(free.getsockname()[1]))
    with running(tmp_path) as (cluster, client):
        first = cluster.add_worker("a", *fixed)
        client.wait_for_workers(1, timeout=60)

        def restart():
            first.kill()
            first.wait()
            second = cluster.add_worker("a", *fixed)
            before.append(len(logged(log)) + 4)  # the most that the first may still have owed
            when(lambda: len(logged(log)) > before[0], lambda: lose(second))

        def lose(worker):
            monkeypatch.setattr("loopwright.autotune.measure.cluster._RESTART", 1)
            worker.kill()

        when(lambda: logged(log), restart)
        with pytest.raises(
            lw.LoopwrightError, match=r"It has none.\n.*trials so far are in the log"
        ):
            autotune.tune(ARGS, seconds=200, log=log, progress=False, cluster=client)
    assert len(logged(log)) > before[0]
    assert lw.compile(ARGS, log=log, threads=1).origin == "record"


def test_the_command_tunes_over_tls_on_only_the_workers_that_fit(tmp_path, monkeypatch):
    key, cert = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=loopwright -days 1"
    command("openssl", *request.split(), "-keyout", key, "-out", cert)
    flags = ["--protocol", "tls", "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
    security = Security(
        tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key, require_encryption=True
    )
    with running(tmp_path, flags, security=security) as (cluster, client):
        cluster.add_worker("a", threads=3)
        client.wait_for_workers(1, timeout=60)
        address = client.scheduler.address
        assert address.startswith("tls://127.0.0.1")

        host = lw.target.Target("llvm").cpu.name
        for target in ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53", "cuda -arch=sm_75"):
            with pytest.raises(lw.LoopwrightError, match=f"no worker.*\n  1 x .*-mcpu={host}"):
                autotune.tune(ARGS, target, cluster=client)
        with pytest.raises(lw.LoopwrightError, match="with 200 threads"):
            autotune.tune(ARGS, threads=200, cluster=client)

        for name, path in {"CA_FILE": cert, "CLIENT__CERT": cert, "CLIENT__KEY": key}.items():
            monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{name}", path)
        kernel = f"{ROOT}/tutorials/deploy/kernels.py:classify"
        words = f"8 32 --trials 1 --log log.jsonl --cluster {address}".split()
        command(sys.executable, "-m", "loopwright", "tune", kernel, *words, cwd=tmp_path)
        assert {record["threads"] for record in logged(tmp_path / "log.jsonl")} == {3}

        client.run(
            exec, "import sys; sys.modules['loopwright.autotune.measure.remote_runner'] = None"
        )
        with pytest.raises(lw.LoopwrightError, match=r"1 x .*ModuleNotFoundError"):
            autotune.tune(ARGS, cluster=client)
    with pytest.raises(lw.LoopwrightError, match="the client is not connected"):
        autotune.tune(ARGS, cluster=client)


def test_a_cluster_that_is_none_is_named():
    with pytest.raises(lw.LoopwrightError, match="must be a Dask client or an address"):
        autotune.tune(ARGS, cluster=8786)
