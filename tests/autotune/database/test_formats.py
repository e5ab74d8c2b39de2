"""The files in ../stored/ were written by release 0.1.0, and must mean the same to every later one.

Never write them again. A new version of a format gets new files beside them.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import loopwright as lw
from loopwright import autotune, te
from loopwright.autotune.database.records import Log, ranked
from loopwright.autotune.report.page import write_report
from tests.support import assert_multiplies, call, matmul

STORED = Path(__file__).parents[1] / "stored"
LOG = STORED / "log_v1.jsonl"
TUNED_FOR = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"

WEIGHTS = (np.arange(16 * 16 * 9, dtype="float32") % 7 - 3).reshape(16, 16, 3, 3)


def convolution():
    X, W = te.placeholder((16, 10, 10), name="X"), te.constant(WEIGHTS, name="W")
    c, r, s = (te.reduce_axis((0, n)) for n in WEIGHTS.shape[1:])
    return X, te.compute(
        (16, 8, 8), lambda o, y, x: te.sum(X[c, y + r, x + s] * W[o, c, r, s], [c, r, s]), name="Y"
    )


def centred_rows():
    X, k = te.placeholder((te.var("rows"), 64), name="X"), te.reduce_axis((0, 64))
    Mean = te.compute(X.shape[:1], lambda i: te.sum(X[i, k], axis=k) / 64, name="Mean")
    return X, te.compute(X.shape, lambda i, j: X[i, j] - Mean[i], name="Centred")


@autotune.template("doubling")
def doubling(size):
    A = te.placeholder((size,), name="A")
    s, cfg = te.create_schedule(B := te.compute((size,), lambda i: A[i] * 2)), autotune.get_config()
    cfg.define_split("tile", B.op.axis[0], candidate=[[-1, 1], [-1, 8]])
    cfg.define_knob("way", ["serial", "vector", "twice"])
    _, inner = cfg["tile"].apply(s, B, B.op.axis[0])
    if cfg["way"].val != "serial":
        s[B].vectorize(inner)
    if cfg["way"].val == "twice":
        raise ValueError("a failed trial")
    return s, [A, B]


def rows():
    return [json.loads(line) for line in LOG.read_text().splitlines()]


@pytest.fixture
def here(tmp_path):
    """The options that take schedules from the stored log, as if it were of this CPU."""
    lines = (json.dumps(row | {"target": lw.target.Target().key}) for row in rows())
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    return {"log": tmp_path / "log.jsonl", "threads": 2, "strict": True}


def test_every_record_is_read_and_is_written_back_with_all_its_fields(tmp_path):
    copy = Log(tmp_path / "copy.jsonl")
    copy.append(*Log(LOG).read())
    assert [json.loads(line) for line in copy.path.read_text().splitlines()] == rows()
    assert any(row["error"] for row in rows())


def test_the_records_are_found_by_their_program_and_target():
    assert lw.compile(matmul(48, 50, 70), TUNED_FOR, log=LOG, threads=2).origin == "record"


def test_a_record_of_the_rules_replays(here):
    args = matmul(48, 50, 70)
    assert_multiplies(lw.compile(args, **here), *args)


def test_a_winner_outranks_a_faster_trial_before_it():
    records = Log(LOG).read()
    faster, winner = records[0], records[-1]
    assert faster.seconds < winner.seconds
    assert ranked(records, faster.task)[0] == winner


def test_a_winograd_record_replays_and_exact_takes_another(here):
    args, x = convolution(), np.random.default_rng(0).standard_normal((16, 10, 10), "float32")
    expected = np.einsum("cyxrs,ocrs->oyx", sliding_window_view(x, (3, 3), (1, 2)), WEIGHTS)
    kernels = [lw.compile(args, exact=exact, **here) for exact in (False, True)]
    assert kernels[0].get_source() != kernels[1].get_source()
    for kernel in kernels:
        np.testing.assert_allclose(call(kernel, args, x), expected, atol=5e-3)


@pytest.mark.parametrize("count", [3, 900])
def test_the_records_of_several_sizes_replay(here, count):
    args, x = centred_rows(), np.arange(count * 64, dtype="float32").reshape(-1, 64) % 11
    centred = call(lw.compile(args, **here), args, x, shapes=[x.shape])
    np.testing.assert_array_equal(centred, x - x.mean(1, keepdims=True))


def test_a_template_takes_its_recorded_knobs(here):
    with autotune.apply_history_best(here["log"]):
        s, args = doubling(4096)
    assert [int(loop.extent) for loop in s[args[1]].loops] == [512, 8]
    x = np.arange(4096, dtype="float32")
    np.testing.assert_array_equal(call(lw.build(s, args), args, x), 2 * x)


def test_the_report_rebuilds_each_schedule_from_the_stored_program(tmp_path, monkeypatch):
    monkeypatch.setattr("loopwright.autotune.report.charts._svg", lambda *_: "")
    write_report(Log(LOG).read(), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert (page.count("create_schedule"), "a failed trial" in page) == (4, True)


def test_a_program_with_every_kind_of_node_keeps_its_key_and_its_meaning():
    program = te.Program.from_json((STORED / "program_v1.json").read_text())
    assert program.key == "187f013e1b1c061673bea581c3b7e60c"
    x = np.random.default_rng(0).standard_normal((7, 3), "float32")
    labels = np.array([2, 0, 2, 1, 2, 0, 3], "int32")
    running, top, counts, bits = lw.compile(program.args)(x, labels, 0.5)
    scaled = np.where(x > 0, x * np.float32([1, 2, 3]), np.cbrt(x) * 0.5)
    np.testing.assert_allclose(running, scaled.cumsum(0), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(top, x.max(1).astype("float16"))
    np.testing.assert_array_equal(counts, np.bincount(labels))
    np.testing.assert_array_equal(bits, x[:, 0].view("int32") // 3)
