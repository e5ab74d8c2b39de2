"""The back end of `torch.compile(model, backend="loopwright")`, a report of it, and `wrap`."""

from loopwright.bridges.torch.capture import backend
from loopwright.bridges.torch.reporting import Report, report
from loopwright.bridges.torch.wrapping import wrap

__all__ = ["Report", "backend", "report", "wrap"]
