"""Tuning on a real Dask scheduler and workers, all on 127.0.0.1."""

import json
import os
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


@contextmanager
def cluster(folder, machines, security=((), ())):
    """Gives the scheduler's address, and the process of a worker for each name of a machine."""
    processes, listing = [], folder / "scheduler.json"

    def start(role, *words, **settings):
        common = [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            listing,
        ]
        program = [sys.executable, "-m", f"distributed.cli.dask_{role}", *common, *words]
        processes.append(
            subprocess.Popen(
                program, env=os.environ | settings, cwd=folder, stderr=subprocess.DEVNULL
            )
        )

    try:
        start("scheduler", "--port", "0", *security[0])
        for name in machines:
            start(
                "worker",
                "--no-nanny",
                "--nthreads",
                "1",
                *security[0],
                LOOPWRIGHT_MACHINE=f"{folder.name}{name}",
            )
        with Client(
            scheduler_file=listing, timeout=60, set_as_default=False, **dict(security[1])
        ) as client:
            client.wait_for_workers(len(machines), timeout=60)
            yield client, processes[1:]
    finally:
        for process in reversed(processes):
            process.kill()
            process.wait()


def stations(client):
    """How many runs each worker is serving."""

    def count():
        from loopwright.autotune import station

        return len(station._stations)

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


def test_each_machine_has_one_station_and_a_lost_one_loses_no_trial(tmp_path):
    args, log, seen = matmul(40, 50, 60), tmp_path / "log.jsonl", []
    with cluster(tmp_path, "aab") as (client, workers):

        def kill_a_station():
            serving, pids = stations(client), client.run(os.getpid)
            seen.extend([sum(serving.values()), logged(log)])
            victim = next(pids[address] for address, count in serving.items() if count)
            next(worker for worker in workers if worker.pid == victim).kill()

        watcher = when(lambda: len(logged(log)) >= 4, kill_a_station)
        result = autotune.tune(
            args, seconds=None, trials=24, log=log, progress=False, cluster=client
        )
        watcher.join(1)
        assert seen[0] == 2
        assert (result.trials, result.failures) == (24, ())
        assert logged(log)[: len(seen[1])] == seen[1]
        assert sum(not record["winner"] for record in logged(log)) == 24
        assert set(stations(client).values()) == {0}
    assert_multiplies(result.build(), *args)
    assert lw.compile(args, log=log).origin == "record"


def test_only_matching_hardware_is_used_and_losing_all_of_it_keeps_the_log(tmp_path, monkeypatch):
    args, log = matmul(20, 30, 40), tmp_path / "log.jsonl"
    host = lw.target.Target("llvm").cpu
    with cluster(tmp_path, "a") as (client, (worker,)):
        for target in ("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53", "cuda -arch=sm_75"):
            with pytest.raises(
                lw.LoopwrightError, match=f"no worker(.|\\n)*1 x .*-mcpu={host.name}"
            ):
                autotune.tune(args, target, cluster=client)
        with pytest.raises(lw.LoopwrightError, match="with 200 threads"):
            autotune.tune(args, threads=200, cluster=client)
        monkeypatch.setattr(autotune.cluster, "_PATIENCE", 2)
        when(lambda: logged(log), worker.kill)
        with pytest.raises(lw.LoopwrightError, match="trials so far are in the log"):
            autotune.tune(args, seconds=60, log=log, progress=False, cluster=client)
    assert lw.compile(args, log=log).origin == "record"


def test_the_command_tunes_over_tls_with_the_workers_thread_count(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=loopwright",
        "-days",
        "1",
    ]
    command("openssl", *request, "-keyout", key, "-out", certificate)
    flags = [
        "--protocol",
        "tls",
        "--tls-ca-file",
        certificate,
        "--tls-cert",
        certificate,
        "--tls-key",
        key,
    ]
    security = Security(
        tls_ca_file=str(certificate),
        tls_client_cert=str(certificate),
        tls_client_key=str(key),
        require_encryption=True,
    )
    monkeypatch.setenv("LOOPWRIGHT_NUM_THREADS", "3")
    with cluster(tmp_path, "a", (flags, {"security": security})) as (client, _):
        monkeypatch.delenv("LOOPWRIGHT_NUM_THREADS")
        for name, path in (
            ("CA_FILE", certificate),
            ("CLIENT__CERT", certificate),
            ("CLIENT__KEY", key),
        ):
            monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{name}", str(path))
        words = [
            f"{ROOT}/tutorials/deploy/kernels.py:classify",
            "8",
            "32",
            "--trials",
            "2",
            "--log",
            "log.jsonl",
        ]
        assert client.scheduler.address.startswith("tls://127.0.0.1")
        command(
            sys.executable,
            "-m",
            "loopwright",
            "tune",
            *words,
            "--cluster",
            client.scheduler.address,
            cwd=tmp_path,
        )
    assert {record["threads"] for record in logged(tmp_path / "log.jsonl")} == {3}


def test_a_cluster_that_is_none_is_named():
    with pytest.raises(lw.LoopwrightError, match="must be a Dask client or an address"):
        autotune.tune(matmul(2, 2, 2), cluster=8786)
