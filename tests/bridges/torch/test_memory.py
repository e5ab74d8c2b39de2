"""Tensors reach kernels by their addresses."""

import numpy as np
import torch

from loopwright.bridges.torch.layouts import Layout
from loopwright.bridges.torch.memory import ArrayViewer, Block


def test_a_half_at_the_address_of_an_earlier_float_is_still_converted():
    """Some of PyTorch's kernels give halves where their traces say float32."""
    view, blocks = ArrayViewer(1), [Block.of(Layout((2,), (1,), torch.float32))]
    first = [torch.tensor([1.0, 2.0], dtype=torch.float16)]
    view(first, blocks)
    second = [first[0].view(torch.float16)[:2].copy_(torch.tensor([3.0, 4.0]))]
    np.testing.assert_array_equal(view(second, blocks)[0], [3, 4])
