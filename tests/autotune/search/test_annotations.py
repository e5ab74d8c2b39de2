"""AutoTVM's `define_annotate`."""

import pytest

import loopwright as lw
from loopwright import autotune, te
from loopwright.autotune import Config
from loopwright.autotune.database.records import Log
from tests.support import assert_multiplies, matmul


def options(count, policy, **more):
    cfg = Config()
    cfg.define_annotate("marks", range(count), policy, **more)
    return cfg.options["marks"]


def two_stages(*shape):
    A = te.placeholder(shape, name="A")
    B = te.compute(shape, lambda *i: A[i] + 1, name="B")
    C = te.compute(shape, lambda *i: B[i] * 2, name="C")
    return te.create_schedule(C.op), A, B, C


def test_each_loop_may_be_unrolled_and_one_may_be_vectorized():
    found = options(2, "try_unroll_vec")
    assert found[0].anns == ["none", "none"]
    assert len({str(x) for x in found}) == 3 * 3 - 1
    for option in found:
        s, A, _, C = two_stages(3, 4)
        option.apply(s, C, C.op.axis)
        text = str(lw.lower(s, [A, C]))
        assert text.count("unrolled(") == option.anns.count("unroll")
        assert text.count("vectorized(") == option.anns.count("vec")
        lw.check(s, [A, C])


@pytest.mark.filterwarnings("ignore:no GPU here")
@pytest.mark.parametrize(("policy", "count"), [("bind_gpu", 5), ("bind_gpu_virtual", 6)])
def test_loops_are_bound_to_a_gpu(policy, count):
    s, A, B, C = two_stages(*range(2, 2 + count))
    s[B].compute_inline()
    (option,) = options(count, policy)
    option.apply(s, C, C.op.axis)
    text = str(lw.lower(s, [A, C]))
    assert all(f"{level}Idx.{x}" in text for level in ("block", "thread") for x in "xy")
    assert ("vthread" in text) == ("virtual" in policy)
    lw.check(s, [A, C], target="cuda")


def test_a_producer_is_computed_at_its_anchor():
    for position, option in enumerate(options(2, "locate_cache")):
        s, A, B, C = two_stages(3, 4, 5)
        option.apply(s, C, C.op.axis[:2], source=[[B]])
        by_hand = te.create_schedule(C.op)
        by_hand[B].compute_at(by_hand[C], C.op.axis[position])
        assert str(lw.lower(s, [A, C])) == str(lw.lower(by_hand, [A, C]))


def test_a_template_is_tuned_over_its_annotations_and_replayed(tmp_path):
    @autotune.template("annotated")
    def annotated():
        A, B, C = matmul(8, 4, 8)
        s, cfg = te.create_schedule(C.op), autotune.get_config()
        s[C].reorder(*C.op.reduce_axis, *C.op.axis)
        cfg.define_annotate("marks", C.op.axis, policy="try_vec")
        cfg["marks"].apply(s, C, C.op.axis, axis_lens=[8, 8], max_unroll=16, cfg=cfg)
        return s, [A, B, C]

    log, target = tmp_path / "log.jsonl", "llvm -num-cores=3"
    result = autotune.tune(annotated.task(), target=target, trials=3, log=log, progress=False)
    assert not result.failures
    assert {x.task.threads for x in Log(log).read()} == {3}
    with autotune.apply_history_best(log):
        s, args = annotated()
    assert str(lw.lower(s, args)) == str(result.lower())
    assert_multiplies(lw.build(s, args), *args)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda *_: options(2, "try_parallel"), "must be try_unroll"),
        (lambda *_: options(1, "bind_gpu"), "at least 2 axes"),
        (lambda *_: options(2, "locate_cache", num_anchor=3), "from 1 to 2"),
        (lambda *at: options(2, "unroll")[0].apply(*at), "of 2 axes, got 1"),
        (lambda *at: options(1, "unroll")[0].apply(*at, max_unroll=4), "max_unroll is 4"),
        (lambda *at: options(1, "vec")[0].apply(*at, vec_size=[4, 8]), "has 6 iterations"),
        (lambda *at: options(1, "locate_cache")[0].apply(*at), "source= needs"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    s, _, _, C = two_stages(6)
    with pytest.raises(lw.LoopwrightError, match=message):
        mistake(s, C, C.op.axis)
