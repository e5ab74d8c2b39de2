"""What a machine is: a CPU's instructions, registers and caches, or a GPU's limits."""

from loopwright.target.target import Target

__all__ = ["Target"]
