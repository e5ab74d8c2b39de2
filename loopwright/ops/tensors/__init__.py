"""The primitives on `te` tensors, and `on_tensors`, which makes public operators of functions.

A primitive returns a lazy tensor: a formula that the next primitive inlines. Only `xp.stage` and
the end of an operator create a stage, so a definition of many steps has just the stages it names.
"""
