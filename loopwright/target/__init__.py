"""What a machine is: its instruction set, vector registers and caches."""

from loopwright.target.target import Target

__all__ = ["Target"]
