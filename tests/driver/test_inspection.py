"""`explain`, `check`, passes of one's own, and notebooks."""

from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import loopwright as lw
from loopwright import ir, te
from loopwright.codegen.llvm import machine
from tests.support import call, chain, integers, matmul, sum_of
from tutorials.matmul import schedule_by_hand

ARGS = matmul(7, 9, 20)


def test_explain_has_every_step():
    explanation = lw.explain(schedule_by_hand(*ARGS), ARGS)
    assert "vectorized(" in str(explanation["lower"])
    assert "ramp(" in str(explanation["vectorize"])
    assert "fmuladd" in explanation.llvm
    assert "loopwright_kernel0:" in explanation.assembly
    assert [line.split()[0] for line in str(explanation).splitlines()] == [
        "lower",
        *(step.__name__ for step in lw.passes.CPU_PASSES),
        "LLVM",
    ]
    with pytest.raises(lw.LoopwrightError, match="There is: lower, pass_tiles_in_place"):
        explanation["vectorise"]


def test_explain_times_a_compilation_and_not_the_cache(monkeypatch):
    runs, optimised = [], machine._optimised
    monkeypatch.setattr(machine, "_optimised", lambda *x: runs.append(x) or optimised(*x))
    args = sum_of(3)
    for _ in range(2):
        lw.explain(te.create_schedule(args[1]), args)
    assert len(runs) == 2


def everything_parallel(function, target):
    def visit(stmt):
        stmt = ir.map_parts(stmt, visit)
        return replace(stmt, kind=ir.LoopKind.PARALLEL) if isinstance(stmt, ir.For) else stmt

    return replace(function, body=visit(function.body))


def adding_for_multiplying(function, target):
    def rule(node):
        is_product = isinstance(node, ir.Apply) and node.op is ir.Op.MUL and node.dtype == "float32"
        return ir.Apply(ir.Op.ADD, node.operands) if is_product else node

    return replace(function, body=ir.map_expressions(function.body, lambda e: ir.rewrite(e, rule)))


def test_a_pass_of_ones_own_runs_in_its_place():
    A, _, C = chain(5)
    pipeline = lw.passes.insert(adding_for_multiplying, after="flatten")
    kernel = lw.build(te.create_schedule(C.op), [A, C], passes=pipeline)
    np.testing.assert_array_equal(call(kernel, [A, C], np.arange(5)), np.arange(5) + 3)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (lw.passes.insert(lambda f, _: None), "the pass <lambda> must return a Function"),
        (lw.passes.insert(lambda f, _: replace(f, params=f.params[1:])), "after the pass <lambda>"),
        ((), "Keep flatten in the pipeline"),
    ],
)
def test_a_pipeline_that_leaves_bad_ir_is_blamed(pipeline, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.build(te.create_schedule(ARGS[2]), ARGS, passes=pipeline)


def test_check_passes_a_sound_schedule_at_the_sizes_given():
    args = matmul(te.var("n"), 9, m := te.var("m"))
    checked = lw.check(schedule_by_hand(*args), args, {args[0]: integers(3, 9), m: 17})
    assert (checked.compared, checked.is_interpreted) == (3 * 17, True)


def test_check_makes_up_indices_that_are_in_range():
    Table, Rows = te.placeholder((3, 4), "bfloat16"), te.placeholder((50,), "int32")
    Out = te.compute((50, 4), lambda i, j: te.exp(Table[Rows[i], j]))
    assert lw.check(te.create_schedule(Out), [Table, Rows, Out]).compared == 200


@pytest.mark.parametrize(
    ("step", "message"),
    [(everything_parallel, "a race"), (adding_for_multiplying, r"differs from the reference: C\[")],
)
def test_check_catches_a_bad_pass(step, message):
    with pytest.raises(lw.LoopwrightError, match=message):
        lw.check(te.create_schedule(ARGS[2]), ARGS, passes=lw.passes.insert(step))


def test_check_says_when_it_could_not_interpret_everything():
    args = sum_of(1000)
    with pytest.warns(UserWarning, match="stopped after 100 iterations"):
        assert not lw.check(te.create_schedule(args[1]), args, steps=100).is_interpreted


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_a_notebook():
    A = te.placeholder((4,), name="<script>重み")
    B = te.compute((4,), lambda i: A[i], name="</td><img>")
    s = te.create_schedule(B)
    for thing in (s, lw.lower(s, [A, B]), lw.explain(s, [A, B], name="<img>")):
        page = Page(thing._repr_html_())
        assert "重み" in page.text
        assert not page.tags & {"script", "img"}
