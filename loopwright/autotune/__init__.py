"""Finds fast schedules: `tune` measures candidates, and `lw.compile` picks one without measuring.

Each subpackage imports only from those listed before it:

    analysis   facts about a program and a machine, for the rules of both targets
    cpu, gpu   the tuning rules and the analytic cost model of each target; add a rule here
    database   the tuning log
    cost       the learned cost models: the shipped one, and the one that trains on the log
    measure    builds and times candidates in worker processes, here or on a cluster
    search     decides what to measure, and picks a schedule for `lw.compile`
    report     the progress bar, the result and the HTML report
"""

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
