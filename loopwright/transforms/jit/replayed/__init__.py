"""The replayed tier: a dry run proves a function pure, and later calls skip its Python.

Start at `dry_run.py`, which runs the function in a `Sandbox` and returns a `Replay`.
"""
