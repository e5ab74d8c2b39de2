"""Where the data is. These two classes are all that sets a rehearsal apart inside a row."""

import torch

import loopwright as lw
from loopwright import dtypes

_CYCLES_PER_SECOND = 2e9  # no GPU is much faster, and a slower one only waits longer


def to_numpy(tensor):
    """`Tensor.numpy` refuses bfloat16."""
    dtype = dtypes.parse(str(tensor.dtype).removeprefix("torch."))
    return tensor.cpu().contiguous().view(torch.uint8).numpy().view(dtype.numpy)


class Shared:
    """Loopwright and its peers work on the same tensors, on the first GPU."""

    device, backend = "cuda", "inductor"

    def describe(self):
        return torch.cuda.get_device_name()

    def for_loopwright(self, tensor):
        return tensor

    def for_torch(self, array):
        return array

    def keep_busy(self, seconds):
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


class Rehearsed:
    """PyTorch stays on the CPU and generates no code. Loopwright has copies on the device."""

    device, backend = "cpu", "eager"

    def describe(self):
        return "A rehearsal at tiny sizes, whose times mean nothing"

    def for_loopwright(self, tensor):
        return lw.nd.array(to_numpy(tensor), lw.cuda())

    def for_torch(self, array):
        return torch.from_numpy(array.numpy().astype("float64"))

    def keep_busy(self, seconds):
        """The stand-in driver puts off all work until something waits for it."""
