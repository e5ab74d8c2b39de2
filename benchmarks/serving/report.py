"""The serving table: a line for each contender of each job."""

from benchmarks.serving.generation import NEW_TOKENS, PROMPT_TOKENS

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
]
_OURS = "Loopwright"


def lines(job, starts, times, failures):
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
        ]
    for name, error in failures.items():
        reason = str(error).strip().partition("\n")[0][:80].replace("|", "/")
        yield ["", name, f"failed: {reason}", *[""] * (len(COLUMNS) - 3)]


def _milliseconds(seconds):
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1}f}"


def _rates(times):
    if "prompt" not in times:
        return "", ""
    decoding = (NEW_TOKENS - 1) / (times["round"] - times["prompt"])  # the prompt gives the first
    return f"{PROMPT_TOKENS / times['prompt']:,.0f}", f"{decoding:.1f}"
