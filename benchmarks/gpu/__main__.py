"""Races Loopwright against eager PyTorch and torch.compile on a GPU. Run nothing else meanwhile.

The exit status is 1 if a row was wrong or failed.
"""

import argparse
import asyncio
import os
import signal
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.gpu import batches, report
from loopwright import libcuda
from loopwright.files import write_atomically


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def command_line():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("rows", nargs="*", help="names of rows, or patterns in them, such as 'matmul*float32'")
    add("--seconds", type=positive, default=420, help="for the whole run; the rest is unfinished")
    add("--report", type=Path, help="a file for the Markdown table, written after each row")
    add("--rounds", type=positive, help="of timing for each row: 15, or 1 in a rehearsal")
    add("--jobs", type=positive, default=min(cores, 16), help="rows that compile at once")
    add("--tune", type=positive, default=0, help="seconds for each row, which then runs alone")
    add("--rehearse", action="store_true", help="tiny sizes, with PyTorch on the CPU")
    return parser


def matching(pattern, names):
    return [pattern] if pattern in names else [x for x in names if fnmatchcase(x, f"*{pattern}*")]


async def until_signalled(work):
    """The signal that cancelled `work`, or 0. A second one does not cut its cleanup short."""
    task, received = asyncio.ensure_future(work), []

    def cancel(number):
        if not received:
            task.cancel()
        received.append(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, cancel, number)
    try:
        await task
    except asyncio.CancelledError:
        return received[0]
    return 0


def main():
    start, parser = time.monotonic(), command_line()
    options = parser.parse_args()
    options.end = start + options.seconds
    options.rounds = options.rounds or (1 if options.rehearse else 15)
    options.jobs = 1 if options.tune else options.jobs

    import torch  # here, so that its seconds count against the deadline

    from benchmarks.gpu.rows import ROWS

    for pattern in (x for x in options.rows if not matching(x, ROWS)):
        parser.error("\n  ".join([f"no row matches {pattern!r}. The rows are:", *ROWS]))
    if not libcuda.device_count() or not (options.rehearse or torch.version.cuda):
        needs = (
            "a CUDA driver, or a stand-in" if options.rehearse else "a GPU, and PyTorch for CUDA"
        )
        parser.exit(1, f"This needs {needs}.\n")
    chosen = {name for pattern in options.rows or [""] for name in matching(pattern, ROWS)}
    outcomes = [report.Outcome(name) for name in ROWS if name in chosen]

    def save():
        if options.report:
            write_atomically(options.report, report.markdown(outcomes).encode(), 0o666)

    def publish(outcome):
        save()
        print(f"{time.monotonic() - start:3.0f} s", report.line(outcome), file=sys.stderr)

    save()
    limits = {name: row.prepare_seconds + options.tune for name, row in ROWS.items()}
    stopped_by = asyncio.run(until_signalled(batches.run(outcomes, limits, options, publish)))
    save()
    print(report.markdown(outcomes), end="")
    is_faulty = any(x.state in (report.WRONG, report.FAILED) for x in outcomes)
    return 128 + stopped_by if stopped_by else int(is_faulty)


if __name__ == "__main__":
    sys.exit(main())
