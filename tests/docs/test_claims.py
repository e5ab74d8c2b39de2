"""What the manual promises, and no test of a package checks."""

import json
import random
import re
from unittest.mock import patch

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.cost.learned import CostModel
from loopwright.autotune.search.space import RuleSpace
from tests.bridges.onnx_support import parsed
from tests.support import ROOT, command, matmul, plainly, sum_of


def test_a_call_releases_the_gil():
    Held = te.compute((1,), lambda _: te.call_extern("int32", "PyGILState_Check"))
    assert plainly([Held]) == [0]


def test_a_library_gives_the_same_bits_on_any_number_of_threads_and_needs_an_old_glibc(tmp_path):
    lw.compile(sum_of(200_000), threads=4).export_library(library := tmp_path / "libsum.so")
    x = np.random.default_rng(0).standard_normal(200_000, np.float32)
    loaded = lw.runtime.load_module(library)
    assert len({loaded.with_threads(n)(x).tobytes() for n in (1, 2, 3, 7)}) == 1
    versions = re.findall(r"GLIBC_2\.(\d+)", command("readelf", "--version-info", library))
    assert max(map(int, versions)) <= 34
    with pytest.raises(lw.LoopwrightError, match="256"):
        loaded.with_threads(257)


def test_a_log_has_the_documented_fields_and_teaches_the_model_of_another_program(tmp_path):
    log, first = tmp_path / "log.jsonl", matmul(24, 16, 32)
    autotune.tune(first, seconds=None, trials=2, log=log, progress=False)
    table = (ROOT / "docs" / "limits.md").read_text().partition("| field of a record")[2]
    cells = "".join(re.findall(r"^\| `[^|]+", table, re.M))
    assert set(re.findall(r"`(\w+)`", cells)) == {
        *json.loads(log.read_text().splitlines()[0]),
        "exact",
    }

    with patch("loopwright.autotune.search.job.CostModel", wraps=CostModel) as model:
        autotune.tune(matmul(32, 8, 48), seconds=None, trials=7, log=log, progress=False)
    _, borrowed, _ = model.call_args.args
    assert {record.task.workload for record in borrowed} == {te.Program(first).key}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda stage, i, k: stage.fuse(i, k), "cannot be fused with a spatial one"),
        (lambda stage, i, k: stage.split(i, te.var("factor")), "must be an integer"),
        (lambda stage, i, k: stage.reorder(k, i), "known only at run time"),
    ],
)
def test_three_harmless_schedules_are_refused(change, reason):
    Ends, X = te.placeholder((4,), "int32"), te.placeholder((9,))
    Sums = te.compute((4,), lambda i: te.sum(X[k := te.reduce_axis((0, Ends[i]))], axis=k))
    s = te.create_schedule(Sums.op)
    with pytest.raises(lw.ScheduleError, match=reason):
        change(s[Sums], *s[Sums].loops)
        lw.lower(s, [Ends, X, Sums])


def test_a_knob_has_a_limit():
    @autotune.template("too many options")
    def template():
        autotune.get_config().define_knob("n", range(200_001))

    with pytest.raises(lw.LoopwrightError, match="200,000"):
        template()


def test_the_parser_reads_as_deep_as_python_does():
    def nest(depth):
        loops = "".join(f"{' ' * n}for i{n} in range(1):\n" for n in range(1, depth))
        return f"def f(A: out(float32[1])):\n{loops}{' ' * depth}A[0] = 1.0"

    assert str(lw.ir.parse(nest(99))).count("range") == 98
    with pytest.raises(lw.LoopwrightError):
        lw.ir.parse(nest(100))


@pytest.mark.parametrize(
    "text",
    [
        "(float[3, 3] x) => (float y) { y = Det(x) }",
        "(float[1, 8, 1] x) => (float[1, 8, 2] y) { y = DFT(x) }",
    ],
)
def test_an_operator_that_runs_in_numpy_stops_an_export(text, tmp_path):
    with pytest.raises(lw.LoopwrightError, match="cannot export"):
        lw.from_onnx(parsed(f"g {text}")).compile().export_library(tmp_path / "libg.so")


def test_importing_leaves_quantized_weights_narrow():
    graph = lw.from_onnx(
        parsed("""g (float[1, 2] x) => (float[1, 1] y) <int8[2, 1] q = {2, 4}, float s = {0.5}> {
            w = DequantizeLinear(q, s)
            y = MatMul(x, w)
        }""")
    )
    stored = [x for x in graph.nodes if x.primitive.name == "constant" and x.shape == (2, 1)]
    assert [x.dtype.name for x in stored] == ["int8"]
    assert graph.evaluate([np.float32([[1, 10]])])[0] == 21


def test_a_scatter_of_elements_into_a_large_output_is_left_on_one_thread():
    Labels, Zeros = te.placeholder((400_000,), "int32"), te.compute((1_000_000,), lambda _: 0)
    Counts = te.scatter(Zeros, Labels.shape, lambda i: (Labels[i], 1), te.sum)
    space = RuleSpace(te.Program([Labels, Counts]), Machine.of("llvm", threads=2))
    assert "parallel" not in space.schedule(space.picks(random.Random(0))[0]).script()
