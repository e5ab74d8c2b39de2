"""Takes a schedule all the way to a module that can be called and exported."""

from loopwright.driver.building import build, lower
from loopwright.driver.compiled import CompiledModule

__all__ = ["CompiledModule", "build", "lower"]
