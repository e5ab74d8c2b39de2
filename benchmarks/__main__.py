"""Runs the benchmarks, and prints them as Markdown tables. Run nothing else meanwhile."""

import argparse
import os
from importlib import import_module

import llvmlite

import loopwright as lw
from benchmarks import (
    ablation,
    accuracy,
    int8,
    loops,
    models,
    overheads,
    race,
    scaling,
    science,
    shapes,
    shipping,
    suite,
    tables,
    training,
    unseen,
)
from benchmarks.pipelines import race as pipelines
from benchmarks.serving import race as serving
from benchmarks.serving import report as serving_report
from benchmarks.tables import table
from loopwright.autotune.analysis.machine import Machine

RACES = {"suite": suite.SUITE, "unseen": unseen.UNSEEN}
_PEERS = {"pipelines": "pipelines.peers", "serving": "serving.peers", "int8": "serving.peers"}
SECTIONS = (
    *RACES,
    "shapes",
    "int8",
    "pipelines",
    "models",
    "torch",
    "serving",
    "training",
    "loops",
    "science",
    "gradients",
    "by-hand",
    "overheads",
    "shipping",
    "cluster",
    "scaling",
    "ablation",
    "trials",
    "accuracy",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument(
        "--rows", nargs="+", default=[""], help="words in the names of the rows to race"
    )
    parser.add_argument(
        "--seconds", type=float, default=30, help="of tuning for each row; 0 for none"
    )
    parser.add_argument("--model-seconds", type=float, default=200, help="of tuning for a model")
    parser.add_argument("--rounds", type=int, default=15, help="of timing for each row")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=serving.CONTENDERS,
        default=serving.CONTENDERS,
        help="of the serving rows; ONNX Runtime or eager always runs, to check the others",
    )
    parser.add_argument("--chart", help="a file for a chart of the suite, such as docs/suite.svg")
    options = parser.parse_args()

    os.environ["LOOPWRIGHT_CACHE_MB"] = "0"  # or the times of builds would be those of the cache
    machine = Machine.of("llvm")
    rounds, threads = options.rounds, machine.threads
    bits = machine.target.vector_bytes * 8
    print(f"{machine.target.cpu.name}, {threads} threads, {bits}-bit vectors")
    ours = f"Loopwright {lw.__version__} (llvmlite {llvmlite.__version__})"
    # The peers take long to import, and start threads, so a section imports only its own.
    needed = (_PEERS.get(section, "peers") for section in options.only)
    peers = [import_module(f"benchmarks.{name}") for name in dict.fromkeys(needed)]
    print(ours, *dict.fromkeys(x for module in peers for x in module.versions()), sep=", ")

    def among(workloads):
        return [x for x in workloads if any(word in x.name for word in options.rows)]

    for section in (name for name in RACES if name in options.only):
        if chosen := among(RACES[section]):
            results = (race.measure(x, options.seconds, rounds, threads) for x in chosen)
            table(tables.COLUMNS, tables.race_rows(results, kept := []))
            if options.chart and section == "suite":
                tables.chart(kept, options.chart)
    others = {
        "shapes": (
            tables.UNTUNED_COLUMNS,
            tables.untuned_rows(race.measure(x, 0, rounds, threads) for x in among(shapes.SHAPES)),
        ),
        "int8": (int8.COLUMNS, int8.rows(among(suite.SUITE), rounds, threads)),
        "pipelines": (pipelines.COLUMNS, pipelines.rows(options.rows, options.seconds, rounds)),
        "models": (models.COLUMNS, models.rows(options.rows, options.model_seconds, rounds)),
        "torch": (models.TORCH_COLUMNS, models.torch_rows(rounds)),
        "serving": (
            serving_report.COLUMNS,
            serving.rows(options.rows, options.contenders, rounds, threads),
        ),
        "training": (training.COLUMNS, training.rows(options.rows, rounds)),
        "loops": (loops.COLUMNS, loops.rows(options.rows, rounds)),
        "science": (science.COLUMNS, science.rows(rounds)),
        "gradients": (
            training.GRADIENT_COLUMNS,
            training.gradient_rows(options.rows, options.seconds, rounds),
        ),
        "by-hand": (["kernel", "against NumPy"], race.against_numpy(suite.matmul, rounds, threads)),
        "overheads": (["overhead", "median"], overheads.rows()),
        "shipping": (shipping.COLUMNS, shipping.rows(rounds)),
        "cluster": (["workload", "trials a second"], shipping.coordinator_rows()),
        "scaling": (scaling.COLUMNS, scaling.rows()),
        "ablation": (ablation.COLUMNS, ablation.rows(options.rows, rounds)),
        "trials": (ablation.RATE_COLUMNS, ablation.rate_rows()),
        "accuracy": (["function", "largest error in ULP"], accuracy.rows()),
    }
    for name, (columns, rows) in others.items():
        if name in options.only:
            table(columns, rows)


if __name__ == "__main__":
    main()
