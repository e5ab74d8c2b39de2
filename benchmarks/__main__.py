"""Runs the benchmarks, and prints them as Markdown tables. Run nothing else meanwhile."""

import argparse

import llvmlite

import loopwright as lw
from benchmarks import accuracy, matmul, overheads, peers, scaling
from loopwright.autotune.machine import Machine

SECTIONS = ("matmul", "by-hand", "overheads", "scaling", "accuracy")


def table(columns, rows):
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--shapes", nargs="+", default=matmul.SHAPES, metavar="[Bx]MxKxN")
    parser.add_argument("--seconds", type=float, default=30, help="of tuning for each row")
    parser.add_argument("--rounds", type=int, default=21, help="of timing for each row")
    options = parser.parse_args()

    machine = Machine.of("llvm")
    rounds, threads = options.rounds, machine.threads
    bits = machine.target.vector_bytes * 8
    print(f"{machine.target.cpu.name}, {threads} threads, {bits}-bit vectors")
    ours = f"Loopwright {lw.__version__} (llvmlite {llvmlite.__version__})"
    print(ours, *peers.versions(), sep=", ")
    if "matmul" in options.only:
        rows = (matmul.row(shape, options.seconds, rounds, threads) for shape in options.shapes)
        table(matmul.COLUMNS, rows)
    if "by-hand" in options.only:
        table(["kernel", "against NumPy"], matmul.against_numpy(rounds, threads))
    if "overheads" in options.only:
        table(["overhead", "median"], overheads.rows())
    if "scaling" in options.only:
        table(scaling.COLUMNS, scaling.rows())
    if "accuracy" in options.only:
        table(["function", "largest error in ULP"], accuracy.rows())


main()
