"""Checks and times the contenders of each serving job, each in a process of its own."""

import multiprocessing
import statistics
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

from benchmarks.serving import report, worker

CONTENDERS = list(dict.fromkeys(x for job in worker.JOBS.values() for x in job.contenders))
_ROW_SECONDS = 20  # of one call by each contender, over all rounds; a slow row gets fewer rounds
_FEWEST_ROUNDS = 5
# A quantised model is wrong if its error is above the first, or that many times the reference's.
_MOST_ERROR, _MOST_ERROR_RATIO = 0.5, 1.5


def rows(words, contenders, rounds, threads):
    """The lines for each job with one of `words` in its name."""
    for job in worker.JOBS.values():
        if any(word.lower() in job.name.lower() for word in words):
            yield from report.lines(job, *_race(job, contenders, rounds, threads))


def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _race(job, chosen, rounds, threads):
    """Dicts by contender: how it started, its median times, its error, and why it failed."""
    with _process() as process:
        in_float = process.submit(worker.prepare, job.name, threads).result()
    reference, *others = job.contenders
    processes, starts, errors, failures = {}, {}, {}, {}
    with ExitStack() as stack:
        for name in (reference, *(x for x in others if x in chosen)):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            process = stack.enter_context(_process())
            try:
                start = process.submit(worker.start, job.name, name, threads, folder).result()
                if job.float_model:
                    errors[name] = _checked_error(start.results, in_float, errors.get(reference))
                else:
                    _check(start.results, starts.get(reference, start).results, job.tolerance)
            except Exception as error:  # such as an operator that one contender lacks
                if name == reference:
                    raise
                print(f"{name} failed on {job.name}:\n{traceback.format_exc()}", file=sys.stderr)
                failures[name] = error
            else:
                processes[name], starts[name] = process, start
        return starts, _median_times(processes, rounds), errors, failures


def _pairs(results, expected):
    for n, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        if got.shape != wanted.shape:
            raise ValueError(f"result {n} has the shape {got.shape}, not {wanted.shape}")
        yield got, wanted


def _checked_error(results, in_float, of_reference):
    """The 2-norm of the difference from the float model, over the norm of that model's results."""
    norms = [np.linalg.norm(got - wanted) for got, wanted in _pairs(results, in_float)]
    error = np.linalg.norm(norms) / np.linalg.norm([np.linalg.norm(x) for x in in_float])
    allowed = _MOST_ERROR if of_reference is None else _MOST_ERROR_RATIO * of_reference
    if not error <= allowed:
        raise ValueError(f"it is {error:.1%} off the float model, and {allowed:.1%} is allowed")
    return error


def _check(results, expected, tolerance):
    for n, (got, wanted) in enumerate(_pairs(results, expected)):
        error = np.abs(got - wanted).max() / np.abs(wanted).max()
        if not error <= tolerance:  # which also catches NaN
            raise ValueError(f"result {n} is off by {error:.1e}, and {tolerance:.0e} is allowed")


def _median_times(processes, rounds):
    samples, spent = {name: [] for name in processes}, 0
    for done in range(rounds):
        if done >= _FEWEST_ROUNDS and spent > _ROW_SECONDS:
            break
        for name, process in processes.items():
            samples[name].append(times := process.submit(worker.time_round).result())
            spent += times["round"]
    return {
        name: {part: statistics.median(x[part] for x in own) for part in own[0]}
        for name, own in samples.items()
    }
