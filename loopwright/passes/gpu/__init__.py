"""The passes for a GPU. They turn a function's loops into the code that one thread runs.

Before `bind_threads`, a function is still correct if its loops simply run in sequence.
"""
