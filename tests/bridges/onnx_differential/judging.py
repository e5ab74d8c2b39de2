"""Draws one model, runs it on both sides, and compares."""

import traceback
from typing import NamedTuple

import numpy as np
import onnx

import loopwright as lw
from loopwright.errors import InternalError, SizeError
from tests.bridges.onnx_differential import operators  # noqa: F401
from tests.bridges.onnx_differential.departures import Case, by_reference, settle
from tests.bridges.onnx_differential.drawing import LAST_RUN, RECIPES, Draw
from tests.bridges.onnx_differential.opening import opened
from tests.bridges.onnx_differential.tolerances import difference
from tests.bridges.onnx_differential.values import in_any_layout
from tests.bridges.onnx_support import session

NAMES = sorted(RECIPES)
DRAWS = 4  # of values, for each model
ATTEMPTS = 8  # at a model that ONNX Runtime accepts: it lacks many dtypes

BUILT, RIGHT, SETTLED, WRONG = "built", "right", "settled", "wrong"
REFUSED_BY_US, REFUSED_BY_THEM = "refused by Loopwright", "refused by ONNX Runtime"
# What becomes of a model with symbolic sizes: its graph covers the run, or not, or it has none.
TRACED, FELL_BACK, OBSTRUCTED = "ran as one graph", "broke an assumption", "met an obstacle"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def name_of(number):
    """The recipes take turns."""
    return NAMES[number % len(NAMES)]


def outcomes(seed, number, in_numpy=False, compiles_symbolic=False):
    """What becomes of a model, and of each of its cases. The seed and the number decide it."""
    rng, name = np.random.default_rng([seed, number]), name_of(number)
    for _ in range(ATTEMPTS):
        RECIPES[name][0](draw := Draw(name, rng))
        model, fed = draw.model()
        varies = any(not x.is_fixed and all(x.shape) for x in fed.values())
        feeds = [{k: x.draw(rng) for k, x in fed.items()} for _ in range(DRAWS if varies else 1)]
        try:
            cases = list(zip(feeds, _expected(model, feeds, draw), strict=True))
        except Exception as error:  # its errors have no base class of their own
            yield Outcome(REFUSED_BY_THEM, str(error))
        else:
            yield from (found := list(_compared(model, cases, draw.tolerance, rng, in_numpy)))
            if fed and found[-1].verdict in (RIGHT, SETTLED):
                yield from _symbolic(model, *cases[0], draw.tolerance, rng, compiles_symbolic)
            return


@np.errstate(all="ignore")
def _expected(model, feeds, draw):
    """The reference evaluator judges a version of an operator that is too new for ONNX Runtime."""
    if draw.opset > LAST_RUN:
        return [by_reference(Case.of(model, feed, draw.tolerance)) for feed in feeds]
    theirs = session(model)
    return [theirs.run(None, feed) for feed in feeds]


def _compared(model, cases, tolerance, rng, in_numpy):
    text = onnx.printer.to_text(model)
    try:
        graph, threads = lw.from_onnx(model), int(rng.integers(1, 3))
        run = graph.evaluate if in_numpy else graph.compile(threads=threads).run
        yield Outcome(BUILT)
        for feed, expected in cases:
            got = run({k: in_any_layout(rng, x) for k, x in feed.items()})
            verdict, detail = _verdict(model, feed, got, expected, tolerance)
            yield Outcome(verdict, f"{detail}\n{text}\n{feed}" if verdict == WRONG else detail)
    except Exception as error:
        if isinstance(error, lw.LoopwrightError) and not isinstance(error, InternalError):
            yield Outcome(REFUSED_BY_US, f"{error}\n{text}")
        else:
            yield Outcome(WRONG, f"{traceback.format_exc(-3)}\n{text}")


def _symbolic(fixed, feed, expected, tolerance, rng, is_compiled):
    """The model ran with fixed shapes, so any error is a fault."""
    model, gained = opened(fixed, feed, rng)
    text = onnx.printer.to_text(model)
    try:
        graph = lw.from_onnx(model)
        yield _coverage(graph, feed | gained)
        got = (graph.compile(threads=1).run if is_compiled else graph.evaluate)(feed | gained)
        verdict, detail = _verdict(fixed, feed, got, expected, tolerance)
    except Exception:
        verdict, detail = WRONG, traceback.format_exc(-3)
    yield Outcome(verdict, f"{detail}\n{text}\n{feed}" if verdict == WRONG else detail)


def _coverage(graph, feed):
    if graph.obstacle:
        return Outcome(OBSTRUCTED, graph.obstacle)
    try:
        lw.graph.Graph.evaluate(graph, feed)  # unlike the model's own, it has no other way to go
    except SizeError as error:
        return Outcome(FELL_BACK, str(error))
    return Outcome(TRACED)


def _verdict(model, feed, got, expected, tolerance):
    if not (fault := difference(got, expected, tolerance)):
        return Outcome(RIGHT)
    if settled := settle(Case.of(model, feed, tolerance)):
        reason, expected, tolerance = settled
        if not (again := difference(got, expected, tolerance)):
            return Outcome(SETTLED, reason)
        fault += f"; by the specification, {again}"
    return Outcome(WRONG, fault)
