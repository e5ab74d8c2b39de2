"""Runs a compiled graph. Start at `executable.py`."""
