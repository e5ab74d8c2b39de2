"""The serving table: a line for each contender of each job."""

from benchmarks.serving.generation import NEW_TOKENS, PROMPT_TOKENS
from benchmarks.tables import failure

COLUMNS = [
    "job",
    "contender",
    "round, ms",
    "fastest peer over ours",
    "prompt, tokens/s",
    "decoding, tokens/s",
    "compile s",
    "call at a new size (again), ms",
    "resident (peak) MB",
    "error against float",
    "export over weights",
]
_OURS = "Loopwright"


def lines(job, starts, times, errors, failures):
    fastest_peer = min(own["round"] for name, own in times.items() if name != _OURS)
    for n, (name, start) in enumerate(starts.items()):
        seconds = times[name]["round"]
        yield [
            "" if n else job.name,
            name,
            _milliseconds(seconds),
            f"**{fastest_peer / seconds:.2f}**" if name == _OURS else "",
            *_rates(times[name]),
            f"{start.compile:.1f}",
            "{} ({})".format(*map(_milliseconds, start.new_size)) if start.new_size else "",
            f"{start.resident_kb / 1024:,.0f} ({start.peak_kb / 1024:,.0f})",
            f"{errors[name]:.1%}" if name in errors else "",
            f"{start.export_ratio:.2f}" if start.export_ratio else "",
        ]
    for name, error in failures.items():
        yield ["", name, failure(error), *[""] * (len(COLUMNS) - 3)]


def _milliseconds(seconds):
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1}f}"


def _rates(times):
    if "prompt" not in times:
        return "", ""
    decoding = (NEW_TOKENS - 1) / (times["round"] - times["prompt"])  # the prompt gives the first
    return f"{PROMPT_TOKENS / times['prompt']:,.0f}", f"{decoding:.1f}"
