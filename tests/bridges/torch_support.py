"""What the tests of `torch.compile` share."""

import pytest
import torch

from loopwright.bridges.torch import report

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    report(clear=True)


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend="loopwright", fullgraph=True, dynamic=dynamic, options=options
    )


def assert_compiled_whole(subgraphs):
    assert (report().subgraphs, report().fallbacks) == (subgraphs, {})
