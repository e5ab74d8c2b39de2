"""Formats times, speeds, counts and errors for the tuner's messages and reports."""

from loopwright.errors import LoopwrightError

_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))


def duration(seconds: float) -> str:
    """Formats a time to four digits in the largest unit that fits, such as "1.25 ms"."""
    scale, unit = next((pair for pair in _UNITS if seconds >= pair[0]), _UNITS[-1])
    return f"{seconds / scale:.4g} {unit}"


def speed(seconds: float, gflops: float) -> str:
    return f"{duration(seconds)}, {gflops:.1f} GFLOPS"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def error_text(error: Exception) -> str:
    """Returns the message of a `LoopwrightError`, or the `repr` of any other exception."""
    return str(error) if isinstance(error, LoopwrightError) else repr(error)
