"""Runs the node tests of the `onnx` package, and writes the table of operators.

    python -m tools.onnx_node_tests [--jobs N] [--numpy] [--verbose] [PATTERN]

A test passes, or is refused with a LoopwrightError. Anything else makes the exit status 1. Only a
native run of all the tests writes the table.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from rich.console import Console
from rich.progress import track

import loopwright as lw
from loopwright.bridges.onnx.converters import CONVERTERS
from loopwright.errors import InternalError

TABLE = Path(__file__).parent.parent / "docs" / "onnx-operators.md"
PASSED, REFUSED, WRONG, CRASHED = "passed", "refused", "wrong", "crashed"

_BATCH = 200  # tests for each worker, which is then replaced, since compiled code stays in memory

# What is refused of ONNX Runtime's own operators, for which the `onnx` package has no tests.
_RUNTIME_LIMITS = {
    "Attention": "`do_rotary`, a shared buffer, masks of 4 axes or of `3 * batch + 2` numbers",
    "FusedGemm": "the activation ParametricSoftplus",
    "GatherBlockQuantized": "data of 8-bit or 4-bit floats, gathering along the quantized axis",
    "GroupQueryAttention": "a quantized or windowed cache, `query_seqlens`, Q and K norms, "
    "`qk_output`, and more or fewer new keys than queries",
    "MatMulNBits": "`g_idx`, `weight_prepacked`, an empty B",
    "MultiHeadAttention": "a shared buffer, `cache_indirection`, the output `qk`, a bias with "
    "packed operands, masks of `3 * batch + 2` numbers",
    "QAttention": "as for Attention",
    "RotaryEmbedding": "`is_packed_batching`, a `scale` other than 1",
}
_RUNTIME_TEXT = """\
## ONNX Runtime's operators

ONNX Runtime's optimiser and quantiser write these operators. All are in the domain `com.microsoft`,
except SimplifiedLayerNormalization. It and LayerNormalization import at any opset.

- A quantized result that is nearly halfway between two steps may round the other way than in
  ONNX Runtime.
- GroupQueryAttention compiles for a past of a symbolic length that every sequence fills, so that
  the cache grows by concatenation and works with `compile(state=...)`. The first prompt may be
  padded on the right. A call whose past has unused rows runs in NumPy, or is an error with `state`.
  To compile a buffer with room to spare, or later steps of sequences that differ in length, give
  the past a fixed length with `shapes=`.
- Files saved at the level `ORT_ENABLE_ALL` may have operators for one processor's memory layout
  (`com.microsoft.nchwc`), which are unsupported. Save them at `ORT_ENABLE_EXTENDED`.

| operator | refused |
|---|---|"""


class Outcome(NamedTuple):
    name: str
    verdict: str
    detail: str = ""
    is_native: bool = False  # whether a compiled kernel ran


@cache
def cases() -> dict[str, Any]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def run_case(name: str, in_numpy: bool = False) -> Outcome:
    case = cases()[name]
    try:
        graph = lw.from_onnx(case.model)
        executable = None if in_numpy else graph.compile()
        for inputs, expected in case.data_sets:
            given = list(map(_array, inputs))
            outputs = executable.run(given) if executable else graph.evaluate(given)
            wanted = list(map(_array, expected))
            if _is_random(case.model):
                outputs, wanted = (list(map(np.zeros_like, x)) for x in (outputs, wanted))
            if fault := _difference(outputs, wanted, case.rtol, case.atol):
                return Outcome(name, WRONG, fault)
    except InternalError as error:
        return Outcome(name, CRASHED, repr(error))
    except lw.LoopwrightError as error:
        return Outcome(name, REFUSED, str(error))
    except Exception as error:
        return Outcome(name, CRASHED, repr(error))
    kernels = executable.kernels if executable else []
    return Outcome(name, PASSED, "", any(not x.startswith("on the host") for x in kernels))


def _is_random(model: onnx.ModelProto) -> bool:
    """Whether the model draws random numbers. ONNX leaves those open, so only types can agree."""
    is_dropping = re.fullmatch(r"test_training_dropout(_default)?(_mask)?", model.graph.name)
    return bool(is_dropping) or any(
        re.match("Random|Bernoulli", x.op_type) for x in model.graph.node
    )


def _array(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_array, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _difference(got: Any, expected: Any, rtol: float, atol: float) -> str:
    """Describes how two results differ, by the tolerances of ONNX's runner. It is "" if not."""
    want = _array(expected)
    if isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        return " ".join(
            filter(None, (_difference(*x, rtol, atol) for x in zip(got, want, strict=True)))
        )
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return "" if got is want else f"expected {want!r}, got {got!r}"
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"expected {want.dtype}{list(want.shape)}, got {got.dtype}{list(got.shape)}"
    if want.dtype.name == "bfloat16":
        got, want, rtol = got.astype(np.float32), want.astype(np.float32), max(rtol, 2**-6)
    agree = np.isclose(got, want, rtol, atol, True) if want.dtype.kind == "f" else got == want
    if agree.all():
        return ""
    return f"{np.sum(~agree)} of {agree.size} differ: {got[~agree][:3]} for {want[~agree][:3]}"


def run_all(names: Sequence[str], jobs: int, in_numpy: bool) -> Iterator[Outcome]:
    """Runs the tests in workers. If one dies, the first unfinished test is retried alone."""
    size, context = _BATCH * jobs, multiprocessing.get_context("fork")
    batches = [names[n : n + size] for n in range(0, len(names), size)]
    while batches:
        batch = batches.pop(0)
        with ProcessPoolExecutor(min(jobs, len(batch)), context) as pool:
            futures = [pool.submit(run_case, name, in_numpy) for name in batch]
            for n, future in enumerate(futures):
                try:
                    yield future.result()
                except BrokenProcessPool:
                    if len(batch) == 1:
                        yield Outcome(batch[0], CRASHED, "its process died")
                    else:
                        batches[:0] = filter(None, [batch[n : n + 1], batch[n + 1 :]])
                    break


def operator_of(name: str) -> str:
    """Returns the operator that a test is for. An expanded test counts as its original does."""
    own = cases().get(re.sub(r"_expanded(_ver\d+)?$", "", name), cases()[name])
    node = own.model.graph.node[0]
    return f"{node.domain}.{node.op_type}".lstrip(".")


def table(outcomes: Sequence[Outcome]) -> str:
    standard = [name for name, converter in CONVERTERS.items() if converter.is_standard]
    by_operator: dict[str, list[Outcome]] = defaultdict(list, {name: [] for name in standard})
    for outcome in outcomes:
        by_operator[operator_of(outcome.name)].append(outcome)
    lines = [
        "# ONNX operators",
        "",
        "This table says which operators `lw.from_onnx` supports.",
        "[Models](models.md#from-onnx) shows how to import a model.",
        "",
        f"The node tests of onnx {onnx.__version__}: {summary(outcomes)}.",
        "`python -m tools.onnx_node_tests` runs them and writes this page.",
        "",
        '- **imported by**: "converter, 7" is a converter of our own, from version 7 of the',
        '  operator on. "function" inlines the function that ONNX defines the operator by.',
        '  "nothing" means that the operator is unsupported.',
        "- **with a kernel**: the passing tests that ran compiled code. In the others, NumPy",
        "  computes the result, or it follows from shapes and small inputs during tracing.",
        "- For random operators, the tests compare only the shape and the dtype.",
        "",
        "| operator | imported by | tests | passed | with a kernel | reasons for refusing |",
        "|---|---|--:|--:|--:|---|",
    ]
    for name, own in sorted(by_operator.items()):
        passed = [x for x in own if x.verdict == PASSED]
        has_function = any("_expanded" not in x.name for x in passed)
        how = (
            f"converter, {CONVERTERS[name].since}"
            if name in CONVERTERS
            else "function" * has_function
        )
        reasons = "; ".join(dict.fromkeys(_reason(x) for x in own if x.verdict != PASSED))
        counts = f"{len(own)} | {len(passed)} | {sum(x.is_native for x in passed)}"
        lines.append(f"| {name} | {how or 'nothing'} | {counts} | {reasons} |")
    return "\n".join([*lines, "", runtime_table()])


def runtime_table() -> str:
    """Returns the page's section on ONNX Runtime's own operators."""
    names = sorted(x.name.rpartition(".")[2] for x in CONVERTERS.values() if not x.is_standard)
    rows = (f"| {name} | {_RUNTIME_LIMITS.get(name, '')} |" for name in names)
    return "\n".join([_RUNTIME_TEXT, *rows, ""])


def _reason(outcome: Outcome) -> str:
    if outcome.verdict != REFUSED:
        return f"**{outcome.verdict}**"
    if found := re.search(r"the element type (\w+)", outcome.detail):
        is_narrow = re.match(r"u?int[24]|float[468]_", found[1])
        return "floats under 16 bits, integers under 8" if is_narrow else f"{found[1]} tensors"
    if found := re.search(r"unsupported operators: (.*)\.\n", outcome.detail):
        return f"no {found[1]}"
    return outcome.detail.rpartition("': ")[2].partition(". ")[0].rstrip(".")


def summary(outcomes: Sequence[Outcome]) -> str:
    counts, native = Counter(x.verdict for x in outcomes), sum(x.is_native for x in outcomes)
    rest = ", ".join(f"{counts[x]:,} {x}" for x in (REFUSED, WRONG, CRASHED))
    return f"of {len(outcomes):,}, {counts[PASSED]:,} passed ({native:,} with a kernel), {rest}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--numpy", action="store_true", help="evaluate the graphs; compile nothing")
    parser.add_argument("--verbose", action="store_true", help="list the refusals too")
    options = parser.parse_args()
    names = [name for name in cases() if re.search(options.pattern, name)]
    running, outcomes = run_all(names, max(options.jobs, 1), options.numpy), []
    # With no thread to refresh the bar, forking the workers is safe.
    for x in track(
        running, "Testing", len(names), auto_refresh=False, console=Console(stderr=True)
    ):
        outcomes.append(x)
        if x.verdict in (WRONG, CRASHED) or (options.verbose and x.verdict == REFUSED):
            print(f"{x.verdict} {x.name}: {x.detail}", flush=True)
    print(summary(outcomes))
    if not options.numpy and not options.pattern:
        TABLE.write_text(table(outcomes))
    return any(x.verdict in (WRONG, CRASHED) for x in outcomes)


if __name__ == "__main__":
    sys.exit(main())
