"""Parses the text that `ir/printer.py` writes back into a graph. The text is never executed."""

from loopwright.graph.parser.blocks import parse

__all__ = ["parse"]
