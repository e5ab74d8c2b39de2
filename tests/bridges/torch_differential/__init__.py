"""A seeded differential test of `torch.compile(backend="loopwright")` against eager PyTorch.

    python -m tests.bridges.torch_differential --cases 20000 --seed 1
    python -m tests.bridges.torch_differential --cases 20000 --symbolic --numpy

A *call* is an operator with its attributes, dtypes and strides (`calls.py`, `operators.py`). It is
compiled once, and a *case* runs it on one draw of values (`values.py`). `trials.py` does that, and
`judging.py` says what counts as the same answer, but for the few `quirks.py` of eager PyTorch.

With symbolic sizes, the draws take turns between the sizes of the sample and larger ones.
"""
