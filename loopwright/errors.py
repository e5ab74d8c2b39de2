"""The errors that Loopwright raises."""

__all__ = ["InternalError", "LoopwrightError", "ScheduleError"]


class LoopwrightError(Exception):
    """The base class of Loopwright's errors. The message names the cause."""


class ScheduleError(LoopwrightError):
    """A schedule is malformed, or would change the answer."""


class SizeError(LoopwrightError):
    """The sizes of a call break a condition that the compiled graph relies on."""


class InternalError(LoopwrightError):
    """The compiler broke one of its own invariants. This is a bug in Loopwright."""
