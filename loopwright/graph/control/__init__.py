"""Branches and loops. Each is a call that holds its bodies as *regions*: graphs of their own."""

from loopwright.graph.control.branches import Cond as Cond
from loopwright.graph.control.branches import cond
from loopwright.graph.control.loops import Loop as Loop
from loopwright.graph.control.loops import scan, while_loop

__all__ = ["cond", "scan", "while_loop"]
