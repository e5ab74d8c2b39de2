"""Finds fast schedules: `tune` measures them, and `lw.compile` picks one without measuring."""

from loopwright import _classic_names
from loopwright.autotune.picking import compile
from loopwright.autotune.result import TuningResult
from loopwright.autotune.tuner import tune

__all__ = ["TuningResult", "compile", "tune"]

__getattr__ = _classic_names(__name__)
