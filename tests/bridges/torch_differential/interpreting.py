"""Runs the bridge's graphs in NumPy, so that no time goes to compiling them."""

from types import SimpleNamespace
from unittest import mock

import numpy as np

from loopwright.graph import Graph


def in_numpy():
    """A context in which `Graph.compile` gives an interpreter."""

    def interpreter(graph, *_, **__):
        def run_into(inputs, outputs, sizes):
            for output, result in zip(outputs, graph.evaluate_at(inputs, sizes), strict=True):
                assert output.shape == result.shape
                np.copyto(output, result)

        return SimpleNamespace(run_into=run_into)

    return mock.patch.object(Graph, "compile", interpreter)
