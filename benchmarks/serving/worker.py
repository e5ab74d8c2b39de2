"""One contender on one job. `race.py` calls these functions in a process that does nothing else."""

import os
import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import memory
from benchmarks.serving import files, onnx_jobs, runtimes, torch_jobs
from benchmarks.timing import median_seconds, wait_until_quiet

JOBS = {job.name: job for job in (*onnx_jobs.JOBS, *torch_jobs.JOBS)}
_timed = {}  # what `start` leaves for `time_round`


@dataclass(frozen=True)
class Start:
    """What the first two rounds of a contender showed. Times are in seconds."""

    results: list
    # From loading the model to the end of the first call, since some compile only then.
    compile: float
    # The first and the second time of the later call that lost most by being at a new size.
    new_size: tuple[float, float] | None
    # Neither counts the processes that a compiler starts.
    resident_kb: int
    peak_kb: int
    # For Loopwright on a quantised model: the size of its library over that of the weights.
    export_ratio: float | None


def prepare(name, threads):
    """Downloads or exports the model, which must not count as any contender's memory.

    If it is quantised, this returns the results of the float model.
    """
    job = JOBS[name]
    reference, load = next(iter(job.contenders.items()))
    runtimes.preload(reference)
    job.model()
    return job.round()(load(job.float_model(), threads)) if job.float_model else None


def start(name, contender, threads, empty_folder):
    os.environ.update(
        LOOPWRIGHT_CACHE_DIR=empty_folder,
        LOOPWRIGHT_CACHE_MB="",
        TORCHINDUCTOR_CACHE_DIR=empty_folder,
    )
    runtimes.preload(contender)
    job = JOBS[name]
    model, play = job.model(), job.round()
    began = time.perf_counter()
    run = job.contenders[contender](model, threads)
    loading = time.perf_counter() - began

    first, second = [], []
    play(partial(_clocked, run, first))
    results = play(partial(_clocked, run, second))
    sizes = memory.resident_kb(), memory.peak_kb()
    later = zip(first[1:], second[1:], strict=True)
    new_size = max(later, key=lambda pair: pair[0] - pair[1], default=None)
    export_ratio = None
    if job.float_model and contender == "Loopwright":
        export_ratio = runtimes.exported_bytes(run, empty_folder) / files.weight_bytes(model)

    _timed["round"] = partial(play, run)
    if job.prompt:
        _timed["prompt"] = partial(job.prompt(), run)
    wait_until_quiet()
    arrays = [np.asarray(x) for x in results]
    return Start(arrays, loading + first[0], new_size, *sizes, export_ratio)


def time_round():
    """The seconds of a round, and of its prompt. Returns once this process's threads are idle."""
    times = median_seconds(_timed, 1)
    wait_until_quiet()
    return times


def _clocked(run, times, inputs):
    began = time.perf_counter()
    outputs = run(inputs)
    times.append(time.perf_counter() - began)
    return outputs
