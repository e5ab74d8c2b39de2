"""Finds fast schedules: `tune` measures them, and `lw.compile` picks one without measuring."""

from functools import partial
from typing import TYPE_CHECKING

from loopwright.autotune.report.result import TuningResult
from loopwright.autotune.search.config import Config
from loopwright.autotune.search.picking import compile
from loopwright.autotune.search.templates import Template, apply_history_best, get_config, template
from loopwright.autotune.tuner import tune, tune_all
from loopwright.not_offered import raise_missing

__all__ = [
    "Config",
    "Template",
    "TuningResult",
    "apply_history_best",
    "compile",
    "get_config",
    "template",
    "tune",
    "tune_all",
]

if not TYPE_CHECKING:  # or a misspelt name would pass as Any
    __getattr__ = partial(raise_missing, __name__)
