"""Branches and loops. Each is a call that holds its bodies as *regions*: graphs of their own."""

from loopwright.graph.control.branches import Cond, cond
from loopwright.graph.control.loops import Loop, scan, while_loop

__all__ = ["Cond", "Loop", "cond", "scan", "while_loop"]
