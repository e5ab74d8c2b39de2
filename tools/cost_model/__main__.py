import argparse
from functools import partial
from operator import attrgetter
from pathlib import Path

from loopwright.autotune.analysis import costs
from loopwright.autotune.cost import shipped
from loopwright.calibration.fitting import fitted
from loopwright.calibration.programs import FAMILIES
from tools import cost_model
from tools.cost_model import fresh, measurements, training

# Families that are held out together, so that none has a twin in the training data.
KINDS = (
    ("matmul", "batched", "distance", "contraction", "similarity"),
    ("dense", "skinny", "quantized", "two layers", "short"),
    ("conv", "conv, channels last", "conv gradient", "other conv"),
    ("depthwise", "pooling", "stencil", "correlation"),
    ("reduction", "norm", "attention", "image norm"),
    ("elementwise", "permutation", "rearrangement", "transpose"),
)
_FOLDS = 5
_MOST_FITTED = 360  # programs


def fit(name):
    """Fits the costs of the CPU in one file of measurements, starting from those shipped now."""
    lines = measurements.lines_of(measurements.FOLDER / f"{name}.jsonl.xz")[-_MOST_FITTED:]
    target = measurements.target_of(lines[0])
    found = fitted([partial(measurements.timed, x) for x in lines], costs.shipped_costs(target))
    path = Path(costs.__file__).with_name("machines") / f"{name}.json"
    path.write_text(costs.Calibration.of(target, found).to_json())


def train():
    with Path(shipped.__file__).with_name(shipped.FILE_NAME).open("wb") as file:
        training.trained(training.examples()).save(file)


def evaluate():
    given, family = training.examples(), attrgetter("family")
    folds = {id(x): n % _FOLDS for n, x in enumerate(given)}
    programs = [lambda x, n=n: folds[id(x)] == n for n in range(_FOLDS)]
    training.table("held-out programs", list(training.held_out(given, programs)), family)
    kinds = [lambda x, kind=kind: x.family in kind for kind in KINDS]
    training.table("held-out families", list(training.held_out(given, kinds)), family)
    names = sorted({x.cpu.partition("-")[0] for x in given})  # at all vector widths
    cpus = [lambda x, name=name: x.cpu.startswith(f"{name}-") for name in names]
    results = list(training.held_out(given, cpus, shipped.TRUST_ELSEWHERE))
    training.table("held-out CPUs", results, attrgetter("cpu"))


def main():
    parser = argparse.ArgumentParser(
        "python -m tools.cost_model",
        description=cost_model.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True)
    for function in (measurements.measure, fit, train, evaluate, fresh.regret):
        commands.add_parser(function.__name__).set_defaults(function=function)
    commands.choices["measure"].add_argument("--minutes", type=float, default=30)
    commands.choices["measure"].add_argument("--target", default="llvm")
    commands.choices["measure"].add_argument(
        "--families", nargs="+", choices=FAMILIES, default=FAMILIES
    )
    commands.choices["fit"].add_argument("name", help="of a file of measurements, as znver3-256")
    commands.choices["regret"].add_argument("--seeds", type=int, default=6)
    options = vars(parser.parse_args())
    options.pop("function")(**options)


if __name__ == "__main__":
    main()
