"""The pictures of a tuning report, as SVG. None of them holds the user's text."""

from __future__ import annotations

import io
import itertools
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
    axes.step(
        numbers, list(itertools.accumulate(times, min)), where="post", color=_MAIN, label="best"
    )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return _svg(axes, "y")


def predictions(trials: Sequence[Record]) -> str:
    axes = _axes("Predicted against measured", "measured ms", "predicted ms")
    timed = [record for record in trials if record.seconds]
    measured = [(record.seconds or 0) * 1e3 for record in timed]
    if timed[0].prediction.version:
        axes.plot(
            measured,
            [x.prediction.estimate * 1e3 for x in timed],
            "x",
            color=_SECOND,
            ms=4,
            label="analytic",
        )
    learned = [
        (t, x.prediction.predicted * 1e3)
        for t, x in zip(measured, timed, strict=True)
        if x.prediction.predicted != x.prediction.estimate
    ]
    if learned:
        axes.plot(*zip(*learned, strict=True), ".", color=_MAIN, label="learned")
    ends = [min(measured), max(measured)]
    axes.plot(ends, ends, color=_FAINT, lw=1, label="exact")
    return _svg(axes, "xy")


def roofline(about: TaskInfo, seconds: float, roof: Roof) -> str:
    axes = _axes("This machine's roofline", "operations for each byte", "GFLOPS")
    intensity = max(about.flops, 1) / max(about.bytes, 1)
    span = np.geomspace(min(intensity / 4, 0.1), max(intensity * 4, 100), 200)
    for label, rate, style in (
        ("memory", roof.memory_bytes, "-"),
        ("last cache", roof.cache_bytes, "--"),
    ):
        axes.plot(span, np.minimum(span * rate, roof.flops) / 1e9, style, color=_FAINT, label=label)
    axes.plot(intensity, max(about.flops, 1) / seconds / 1e9, "o", color=_MAIN, label="best")
    return _svg(axes, "xy")


def _axes(title: str, x: str, y: str) -> Any:
    axes = Figure(figsize=(4.2, 3.1), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Any, logarithmic: str) -> str:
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
        axes.figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]
