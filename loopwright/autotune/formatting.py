"""Times, speeds and counts, as the progress bar, the result and the report all show them."""

_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))


def duration(seconds: float) -> str:
    """Four digits, in the largest unit that needs no leading zero."""
    scale, unit = next((pair for pair in _UNITS if seconds >= pair[0]), _UNITS[-1])
    return f"{seconds / scale:.4g} {unit}"


def speed(seconds: float, gflops: float) -> str:
    return f"{duration(seconds)}, {gflops:.1f} GFLOPS"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
