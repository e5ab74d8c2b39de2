import warnings

import numpy as np
import pytest

import loopwright as lw
from loopwright import autotune, te
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.cost.learned import CostModel
from loopwright.autotune.database.records import Prediction, Record
from loopwright.autotune.measure import executor
from loopwright.autotune.search.templates import TemplateSpace
from tests.support import assert_multiplies, call, matmul


@autotune.template("matmul")
def tiled(size):
    A, B, C = matmul(size, size, size)
    s, cfg = te.create_schedule(C.op), autotune.get_config()
    (i, j), (k,) = C.op.axis, C.op.reduce_axis
    cfg.define_split("rows", i, num_outputs=3)
    cfg.define_knob("lanes", [1, 8, 16])
    cfg.define_reorder("order", [k, j])
    *_, row = cfg["rows"].apply(s, C, i)
    outer, lane = s[C].split(j, cfg["lanes"].val)
    s[C].reorder(*cfg["order"].apply(s, C, [outer, k]), row, lane)
    s[C].vectorize(lane)
    return s, [A, B, C]


def test_with_no_record_each_knob_has_its_first_option():
    s, args = tiled(12)
    assert [int(loop.extent) for loop in s[args[2]].loops] == [12, 1, 12, 12, 1, 1]
    assert_multiplies(lw.build(s, args), *args)


def test_the_parts_of_a_split_multiply_to_its_length():
    cfg = autotune.get_config()
    cfg.define_split("tile", 12, num_outputs=3)
    sizes = [tuple(option.size) for option in cfg.options["tile"]]
    assert len(set(sizes)) == 18
    assert {int(np.prod(size)) for size in sizes} == {12}


def test_the_spellings_of_autotvm_change_nothing():
    cfg, (i, _) = autotune.get_config(), matmul(12, 4, 4)[2].op.axis
    cfg.add_flop(10**9)
    assert cfg.options == {}
    cfg.define_split("rows", cfg.axis(i))
    cfg.define_split("depth", cfg.reduce_axis(4))
    assert (cfg.is_fallback, cfg["rows"].size, cfg["depth"].size) == (True, [12, 1], [4, 1])


def test_the_model_learns_from_listed_splits_of_any_length_under_the_target():
    @autotune.template("listed")
    def listed():
        assert lw.target.Target.current().cpu.name == "cortex-a53"
        autotune.get_config().define_split("tile", 8, candidate=[[-1, 2], [-1, 2, 2]])
        args = matmul(8, 8, 8)
        return te.create_schedule(args[2]), args

    space = TemplateSpace(
        listed.task(), Machine.of("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53")
    )
    both = [space.candidate(((), (n,))) for n in range(2)]
    records = [
        Record(None, None, None, seconds, prediction=Prediction(features=x.features))
        for x, seconds in zip(both, (2.0, 3.0), strict=True)
    ]
    np.testing.assert_allclose(CostModel(records * 8, (), both)(both), [2, 3], rtol=0.02)


def test_the_best_record_applies_to_the_same_arguments_only(tmp_path):
    result = autotune.tune(tiled.task(48), trials=8, log=tmp_path / "log", progress=False)
    assert (result.trials, result.failures) == (8, ())
    assert set(result.config) == {"rows", "lanes", "order"}
    assert_multiplies(result.build(), *result.args)
    default = str(lw.lower(*tiled(24)))
    with autotune.apply_history_best(tmp_path / "log"):
        assert str(lw.lower(*tiled(48))) == str(lw.lower(result.schedule, result.args))
        assert str(lw.lower(*tiled(24))) == default


@autotune.template("unruly")
def unruly(*behaviours):
    autotune.get_config().define_knob("does", behaviours)
    does, A = autotune.get_config()["does"].val, te.placeholder((4,), "int32")
    if does == "raise":
        raise ValueError("no luck")
    extra = {"right": 0, "wrong": 1}.get(does)
    B = te.compute(
        (4,), lambda i: A[i] + (te.call_extern("int32", does) if extra is None else extra), name="B"
    )
    return te.create_schedule(B), [A, B]


def test_each_way_to_fail_costs_one_trial_and_is_reported(monkeypatch):
    monkeypatch.setattr(executor, "_run_limit", lambda *_: 2)
    result = autotune.tune(unruly.task("right", "raise", "abort", "pause", "wrong"), progress=False)
    assert (result.trials, result.config) == (5, {"does": "'right'"})
    assert sorted(failure.partition(":")[0] for failure in result.failures) == [
        "crashed",
        "did not build",
        "timed out",
        "wrong answer",
    ]


def test_a_template_that_always_raises_says_why():
    with pytest.raises(lw.LoopwrightError, match="always raises: ValueError"):
        autotune.tune(unruly.task("raise"))


def test_a_template_with_no_knobs_takes_one_trial():
    @autotune.template("fixed")
    def fixed():
        args = matmul(4, 4, 4)
        return te.create_schedule(args[2]), args

    assert autotune.tune(fixed.task(), progress=False).trials == 1


def test_records_of_a_template_that_has_changed_are_neither_trusted_nor_held_against_it(tmp_path):
    def scaling(factors):
        @autotune.template("scaling")
        def scale():
            autotune.get_config().define_knob("way", [0, 1])
            A, factor = te.placeholder((4,)), factors[autotune.get_config()["way"].val]
            B = te.compute((4,), lambda i: A[i] * factor)
            return te.create_schedule(B), [A, B]

        with warnings.catch_warnings(action="ignore"):
            result = autotune.tune(scale.task(), log=tmp_path / "log", progress=False)
        return result.trials, len(result.failures), call(result.build(), result.args, [1] * 4)[0]

    assert scaling([2, 3]) == (2, 1, 2)
    assert scaling([2, 2]) == (1, 0, 2)
    assert scaling([5, 3]) == (1, 0, 5)


def test_knobs_may_be_functions_and_may_depend_on_other_knobs():
    @autotune.template("nested")
    def nested(size=16):
        A, B, C = matmul(size, size, size)
        s, cfg = te.create_schedule(C.op), autotune.get_config()
        cfg.define_knob("how", [None, lambda axis, n: s[C].split(axis, n)])
        if cfg["how"].val:
            cfg.define_knob("factor", [2, 4])
            cfg["how"].val(C.op.axis[0], cfg["factor"].val)
        return s, [A, B, C]

    assert autotune.tune(nested.task(), progress=False).trials == 3
    assert nested.task().key == nested.task(size=np.int64(16)).key != nested.task(8).key
