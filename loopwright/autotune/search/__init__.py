"""Decides which schedules to measure, or picks one without measuring (`picking`).

A `job` searches one `space` by `evolution`, and `budget` divides the time among jobs. A space comes
from the rules, or from a user's template (`templates`, `config`). `versions` decides how many
schedules a program with symbolic sizes needs.
"""
