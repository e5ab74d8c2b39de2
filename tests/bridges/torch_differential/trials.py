"""Compiles one call, and runs it on each kind of values beside eager PyTorch."""

import functools
import random
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch

from loopwright.bridges.torch import report, subgraphs
from tests.bridges.torch_differential.calls import Call, call_of
from tests.bridges.torch_differential.judging import Standard
from tests.bridges.torch_differential.values import KINDS, drawn


@dataclass
class Outcome:
    """`counts` has how many draws went each way:

    cases        Loopwright ran all of the call.
    partial      PyTorch ran some of it. These are judged too.
    eager        PyTorch ran all of it, as none of it converts.
    quirks       The answers differ only as `quirks.py` allows.
    untraceable  PyTorch's own `aot_eager` departs from eager mode, and Loopwright follows it.

    Besides, `resized` counts the calls whose compiled code also served a second size.
    """

    call: Call | None
    counts: Counter = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)
    converters: set[str] = field(default_factory=set)
    fallbacks: list[str] = field(default_factory=list)


def trial(key, is_symbolic=False):
    call, rng = call_of(key), random.Random(key)
    outcome = Outcome(call)
    if call is None:
        return outcome
    eager, sample = (
        functools.partial(_results, call, call.function),
        [x.sample for x in call.operands],
    )
    if isinstance(eager(sample), Exception):
        return outcome
    torch.compiler.reset()
    report(clear=True)
    ours, traced = (
        functools.partial(_results, call, _compiled(call.function, backend, is_symbolic))
        for backend in ("loopwright", "aot_eager")
    )
    with mock.patch.object(subgraphs, "convert", wraps=subgraphs.convert) as convert:
        got = ours(sample)
    compiled = report()
    converted = [str(x.args[0].target) for x in convert.call_args_list]
    standard = Standard.of(call.name, converted, compiled.fallbacks, call.gradients)
    outcome.converters.update(converted)
    outcome.fallbacks += [f"{name}: {', '.join(why)}" for name, why in compiled.fallbacks.items()]
    larger = _larger(call, eager, rng) if is_symbolic else None

    values = sample
    for turn, kind in enumerate(KINDS if compiled.subgraphs else KINDS[:1]):
        if kind != "sample":
            kind = "wide" if kind == "extremes" and not standard.takes_extremes else kind
            operands = larger if larger and turn % 2 else call.operands
            got = ours(values := [x.drawn(kind, rng) for x in operands])
            outcome.counts["resized"] += bool(larger) and turn == 1 and not report().subgraphs
        is_partial = compiled.fallbacks | report(clear=True).fallbacks
        way = "eager" if not compiled.subgraphs else "partial" if is_partial else "cases"
        if strictly := standard._replace(quirks=[]).difference(eager, values, got):
            difference = standard.difference(eager, values, got)
            if difference and not _is_lost_in_tracing(standard, eager, traced, values, got):
                outcome.wrong.append(f"{kind}: {difference}")
            else:
                way = "untraceable" if difference else "quirks"
                outcome.excused.append(f"{way}, {kind}: {strictly}")
        outcome.counts[way] += 1
    return outcome


def _larger(call, eager, rng):
    """The operands at other sizes that eager accepts, or None. Equal extents stay equal."""
    extents = sorted({n for x in call.operands for n in x.sample.shape if n > 1})
    for share in (1, 0.7, 0.5, 0.5, 0.3, 0.3):
        sizes = {n: n + rng.choice([1, 2, 3, n]) for n in extents if rng.random() < share}
        operands = [x.resized(sizes) for x in call.operands]
        if sizes and not isinstance(eager([x.sample for x in operands]), Exception):
            return operands
    return None


def _is_lost_in_tracing(standard, eager, traced, values, got):
    """Whether no backend could do better: the graph that it is given is already at fault."""
    is_faithful = not standard.difference(eager, values, traced(values))
    return not is_faithful and not standard.difference(traced, values, got)


def _compiled(function, backend, dynamic):
    """Dynamo passes the function on whole, as it cannot follow all that an OpInfo does."""
    whole = torch.compiler.allow_in_graph(function)
    return torch.compile(lambda *x: whole(*x), backend=backend, dynamic=dynamic, fullgraph=True)


def _results(call, function, values):
    """The results, then the operands as the call leaves them, then the gradients. Or an error."""
    tensors = [x.laid_out(own) for x, own in zip(call.operands, values, strict=True)]
    torch.default_generator.manual_seed(0)
    try:
        results = function(*tensors)
        ends, gradients = [y for y in results if y.requires_grad], []
        if ends:
            rng = random.Random(0)
            # bfloat16 and float16 both hold these, so a run in float64 gets the same ones.
            heads = [drawn(y.shape, torch.bfloat16, "plain", rng).to(y.dtype) for y in ends]
            sources = [x for x in tensors if x.requires_grad]
            gradients = torch.autograd.grad(ends, sources, heads, materialize_grads=True)
    except Exception as error:
        return error
    return [x.detach().to_dense() for x in (*results, *tensors, *gradients)]
