"""Draws the charts of a tuning report as SVG. They hold no user text, so need no escaping."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from loopwright.autotune.database.records import Record, TaskInfo
from loopwright.autotune.measure.roofline import Roof

_MAIN, _SECOND, _FAINT = "#1f6fb2", "#d9822b", "#9aa5ad"


def progress(trials: Sequence[Record]) -> str:
    axes = _axes("Best so far", "trial", "ms")
    timed = [(n, record.seconds * 1e3) for n, record in enumerate(trials, 1) if record.seconds]
    numbers, times = zip(*timed, strict=True)
    axes.plot(numbers, times, ".", color=_FAINT, label="each trial")
    axes.step(numbers, np.minimum.accumulate(times), where="post", color=_MAIN, label="best")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return _svg(axes, "y")


def predictions(trials: Sequence[Record]) -> str:
    axes = _axes("Predicted against measured", "measured ms", "predicted ms")
    timed = [record for record in trials if record.seconds]
    rows = [(x.seconds, x.prediction.estimate, x.prediction.predicted) for x in timed]
    measured, analytic, learned = np.array(rows).T * 1e3
    if timed[0].prediction.version:  # a template has no estimate
        axes.plot(measured, analytic, "x", color=_SECOND, ms=4, label="before any trial")
    if (is_learned := learned != analytic).any():
        axes.plot(
            measured[is_learned], learned[is_learned], ".", color=_MAIN, label="learned from trials"
        )
    ends = [min(measured), max(measured)]
    axes.plot(ends, ends, color=_FAINT, lw=1, label="exact")
    return _svg(axes, "xy")


def roofline(about: TaskInfo, seconds: float, roof: Roof) -> str:
    axes = _axes("This machine's roofline", "operations for each byte", "GFLOPS")
    intensity = max(about.flops, 1) / max(about.bytes, 1)
    span = np.geomspace(min(intensity / 4, 0.1), max(intensity * 4, 100), 200)
    limits = ("memory", roof.memory_bytes, "-"), ("last cache", roof.cache_bytes, "--")
    for label, rate, style in limits:
        axes.plot(span, np.minimum(span * rate, roof.flops) / 1e9, style, color=_FAINT, label=label)
    axes.plot(intensity, max(about.flops, 1) / seconds / 1e9, "o", color=_MAIN, label="best")
    return _svg(axes, "xy")


def _axes(title: str, x: str, y: str) -> Any:
    axes = Figure(figsize=(4.2, 3.1), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Any, logarithmic: str) -> str:
    """Returns a chart as SVG, with a log scale on the axes named in `logarithmic`, such as "xy"."""
    for name in logarithmic:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_view_interval()
        steps = ticker.LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,))
        axis.set_major_locator(ticker.MaxNLocator(5) if high < 5 * low else steps)
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(ticker.NullLocator())
    axes.legend(frameon=False, fontsize=9)
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        omitted = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        axes.figure.savefig(text, format="svg", metadata=omitted)
    return text.getvalue()[text.getvalue().index("<svg") :]
