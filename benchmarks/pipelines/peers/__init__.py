"""The pipelines in other libraries, with a module for each.

A function there has the name of our program, and takes the input arrays. It returns a call that
gives the result, or a dict of such calls if there are several good ways. It allocates outputs and
temporaries beforehand wherever the library allows that.
"""

from importlib.metadata import version

import cv2
import numba
import scipy
import torch

from benchmarks.pipelines.peers import in_halide, in_numba, in_opencv, in_scipy, in_torch

_LIBRARIES = {
    "Halide": (in_halide, version("halide")),
    "OpenCV": (in_opencv, cv2.__version__),
    "SciPy": (in_scipy, scipy.__version__),
    "Numba": (in_numba, numba.__version__),
    "PyTorch": (in_torch, torch.__version__),
}


def versions():
    return [f"{name} {number}" for name, (_, number) in _LIBRARIES.items()]


def contenders(operation, inputs):
    """Maps each peer that has the operation to a call that runs it, and returns its result."""
    found = {}
    for name, (module, _) in _LIBRARIES.items():
        if prepare := getattr(module, operation, None):
            calls = prepare(*inputs)
            if callable(calls):
                found[name] = calls
            else:
                found |= {f"{name} ({way})": call for way, call in calls.items()}
    return found
