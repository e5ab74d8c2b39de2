"""Helpers that build and test the manual. `python -m tools.manual` refreshes its output blocks."""
