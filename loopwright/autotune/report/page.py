"""Writes the tuning report: one self-contained HTML file with no scripts."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from html import escape

from loopwright.autotune.database.records import (
    Record,
    by_task,
    program_of,
    ranked,
    require_no_log,
    trials_of,
)
from loopwright.autotune.formatting import duration
from loopwright.autotune.measure import roofline
from loopwright.autotune.report import charts
from loopwright.errors import LoopwrightError
from loopwright.files import as_path, write_atomically
from loopwright.ir import html
from loopwright.ir.program import Program
from loopwright.target import Target

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2529; max-width: 78rem; margin: 2rem auto;
       padding: 0 1rem }
h2 { border-top: 1px solid #d5dbdf; padding-top: 1.2rem }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 1rem }
.charts svg { width: 100%; max-width: 32rem; height: auto }
table { border-collapse: collapse; margin: 1rem 0 }
th, td { padding: .2rem 1.6rem .2rem 0; border-bottom: 1px solid #e6eaed }
pre { background: #f5f7f8; padding: 1rem; overflow-x: auto; font-size: 13px }
"""


def write_report(records: Sequence[Record], path: str | os.PathLike[str]) -> None:
    require_no_log(file := as_path(path))
    sections = "\n".join(map(_section, by_task(records).values()))
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Tuning report</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>Tuning report</h1>\n{sections}\n</body></html>\n"
    )
    write_atomically(file, page.encode(errors="replace"), 0o666)


def _section(records: Sequence[Record]) -> str:
    task, about = records[0].task, records[0].about
    trials = trials_of(records)
    failed = [record.error for record in trials if record.error]
    facts = {
        "target": task.target,
        "threads": task.threads,
        "trials": len(trials),
        "failed": len(failed),
    }
    parts = []
    if (ranking := ranked(records, task)) and (seconds := ranking[0].seconds):
        facts["best"], facts["GFLOPS"] = duration(seconds), f"{about.gflops(seconds):.1f}"
        facts["algorithm"] = ranking[0].recipe.rewrite or "as written"
        parts += [_charts(trials if any(x.seconds for x in trials) else ranking, seconds)]
        parts += ["<h3>Schedule</h3>", _schedule(ranking[0], records)]
    parts += ["<h3>Failures</h3>", _failures(failed) if failed else "<p>None.</p>"]
    summary = html.table(list(facts), [list(map(str, facts.values()))])
    return "\n".join([f"<h2>{escape(about.name)}</h2>", summary, *parts])


def _charts(trials: Sequence[Record], best: float) -> str:
    task, about = trials[0].task, trials[0].about
    pictures = [charts.progress(trials), charts.predictions(trials)]
    note = "<p>It was not tuned on this CPU, so it has no roofline here.</p>"
    if task.target == Target("llvm").key:
        with suppress(LoopwrightError):  # a log may name any number of threads
            pictures.append(charts.roofline(about, best, roofline.measured(task.threads)))
            note = ""
    return f'<div class="charts">{"".join(pictures)}</div>{note}'


def _schedule(best: Record, records: Sequence[Record]) -> str:
    if best.recipe.config is not None:
        return html.table(("knob", "value"), best.recipe.config.items())
    try:
        program = Program.from_json(program_of(records) or "")
        return html.code(best.recipe.script(best.recipe.schedule(program), program))
    except LoopwrightError:  # the record that held the program is lost, so the trace must do
        return html.code("\n".join(map(str, best.recipe.trace)))


def _failures(errors: Sequence[str]) -> str:
    causes = Counter(error.partition(":")[0] for error in errors)
    examples = {error.partition(":")[0]: error for error in reversed(errors)}
    rows = [(cause, str(count), examples[cause]) for cause, count in causes.most_common()]
    return html.table(("cause", "trials", "first example"), rows)
