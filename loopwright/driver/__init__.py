"""Compiles a schedule to a module that can be called and exported: `lower`, `build` and more."""

from loopwright.driver.building import build, lower
from loopwright.driver.checking import Checked, check
from loopwright.driver.compiled import CompiledModule
from loopwright.driver.explaining import Explanation, explain

__all__ = ["Checked", "CompiledModule", "Explanation", "build", "check", "explain", "lower"]
