"""The back end of `torch.compile(model, backend="loopwright")`, and a report of what it did."""

from loopwright.bridges.torch.capture import backend
from loopwright.bridges.torch.reporting import Report, report

__all__ = ["Report", "backend", "report"]
