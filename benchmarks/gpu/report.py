"""What is known of each row, and the Markdown that shows it."""

import statistics
from dataclasses import dataclass, field

OURS, EAGER, COMPILED = CONTENDERS = "Loopwright", "eager", "torch.compile"
UNFINISHED, READY, MEASURED, WRONG, FAILED = "unfinished", "ready", "measured", "wrong", "failed"

_MEASURES = ("kernel", "call")
_CAP = 2.5  # on a row's ratio in a mean, so that one weak peer cannot carry it
_COLUMNS = [
    "workload",
    *(x for measure in _MEASURES for x in (f"{measure} µs", EAGER, COMPILED, "ratio")),
    "compile s",
    COMPILED,
    "error",
]
_WAITS = "†"


@dataclass
class Outcome:
    name: str
    state: str = UNFINISHED
    stage: str = ""  # what its process last began, for the message if it gets no further
    cause: str = ""
    notes: list[str] = field(default_factory=list)
    machine: str = ""
    error: float | None = None
    compile_seconds: dict[str, float] = field(default_factory=dict)
    times: dict[str, dict] = field(default_factory=dict)  # from `timing.medians`

    def ratio(self, measure):
        peers = (x[measure] for name, x in self.times.items() if name != OURS)
        return min(peers) / self.times[OURS][measure]

    @property
    def verdict(self):
        return UNFINISHED if self.state == READY else self.state

    @property
    def remarks(self):
        cause = " ".join(filter(None, [self.verdict, self.stage and f"({self.stage})"]))
        return [f"{cause}: {self.cause}"] * bool(self.cause) + self.notes


def markdown(outcomes):
    """The whole report. A row with no result yet is listed as unfinished."""
    machine = next((f"{x.machine}." for x in outcomes if x.machine), "")
    table = [_line(_COLUMNS), f"|---|{'--:|' * (len(_COLUMNS) - 1)}", *map(line, outcomes)]
    if measured := [x for x in outcomes if x.state == MEASURED]:
        means = (
            statistics.geometric_mean(min(x.ratio(y), _CAP) for x in measured) for y in _MEASURES
        )
        label = f"**geometric mean** of {len(measured)} of {len(outcomes)} rows, capped at {_CAP}"
        cells = (x for mean in means for x in ("", "", "", f"**{_figure(mean)}**"))
        table.append(_line([label, *cells, "", "", ""]))
    waits = any(times["waits"] for x in measured for times in x.times.values())
    footnote = f"{_WAITS} The call waits for the GPU, so this includes some time on the host."
    remarks = [f"- {x.name}: {remark}" for x in outcomes for remark in x.remarks]
    parts = machine, "\n".join(table), footnote * waits, "\n".join(remarks)
    return "\n\n".join(filter(None, parts)) + "\n"


def line(outcome):
    cells = [outcome.name]
    for measure in _MEASURES:
        cells += (_microseconds(outcome.times.get(name), measure) for name in CONTENDERS)
        cells.append(_figure(outcome.ratio(measure)) if outcome.times else outcome.verdict)
    seconds = map(outcome.compile_seconds.get, (OURS, COMPILED))
    cells += ("" if x is None else f"{x:.1f}" for x in seconds)
    return _line([*cells, "" if outcome.error is None else f"{outcome.error:.0e}"])


def _microseconds(times, measure):
    if not times:
        return ""
    value = times[measure] * 1e6
    return f"{value:,.{int(value < 100)}f}{_WAITS * (measure == 'kernel' and times['waits'])}"


def _figure(ratio):
    """A heavy loss keeps its leading digit."""
    return f"{ratio:.2f}" if ratio >= 0.01 else f"{ratio:.0e}"


def _line(cells):
    return f"| {' | '.join(cells)} |"
