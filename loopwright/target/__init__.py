"""Describes the machine to compile for: a CPU's instructions and caches, or a GPU's limits."""

from loopwright.target.target import Target

__all__ = ["Target"]
