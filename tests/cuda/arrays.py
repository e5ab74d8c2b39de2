"""Other libraries' arrays and streams, as a call sees them. They use the driver, and no PyCUDA."""

import ctypes
from ctypes import c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

from loopwright import libcuda
from loopwright.runtime import streams


def new_stream():
    """A stream that, like PyTorch's, does not wait for the default stream."""
    with streams.on_device(0):
        return libcuda.fetch(c_void_p, "cuStreamCreate", 1)


class Foreign:
    """A GPU array that is filled through its stream. `read` waits for that stream alone."""

    def __init__(self, values, stream=0, offset=0, device=0):
        self.values, self.stream, self.device = values, stream, device
        with streams.on_device(device):
            self.address = (
                libcuda.fetch(c_void_p, "cuMemAlloc_v2", c_size_t(values.nbytes + offset)) + offset
            )
        self.overwrite(values)

    def overwrite(self, values):
        with streams.on_device(self.device):
            self._copy("cuMemcpyHtoDAsync_v2", self.address, values.ctypes.data)

    def _copy(self, function, to, source):
        size = c_size_t(self.values.nbytes)
        libcuda.call(function, c_void_p(to), c_void_p(source), size, c_void_p(self.stream))

    def read(self):
        result = np.empty_like(self.values)
        with streams.on_device(self.device):
            self._copy("cuMemcpyDtoHAsync_v2", result.ctypes.data, self.address)
            streams.wait_for(self.stream)
        return result

    def interface(self, **more):
        described = self.values.__array_interface__
        return {
            **{x: described[x] for x in ("shape", "typestr", "strides")},
            "data": (self.address, False),
            **more,
        }


class LikeCupy(Foreign):
    @property
    def __cuda_array_interface__(self):
        return self.interface(version=3, stream=self.stream or 1)


class LikeTorch(Foreign):
    @property
    def __cuda_array_interface__(self):
        return self.interface(version=2)


class PlainTensor(Foreign):
    """A fake `torch.Tensor`, with that class's name and the methods that a call uses."""

    is_cuda, is_sparse, requires_grad = True, False, False

    def __init__(self, values, stream):
        super().__init__(values, stream)
        self.shape, self.dtype = values.shape, f"torch.{values.dtype}"
        self.data_ptr, self.get_device = lambda: self.address, lambda: 0
        self.is_contiguous, self.is_neg = lambda: True, lambda: False


PlainTensor.__module__, PlainTensor.__name__ = "torch", "Tensor"


def like_the_torch_module(stream):
    current = SimpleNamespace(cuda_stream=stream)
    return SimpleNamespace(
        Tensor=LikeTorch,
        cuda=SimpleNamespace(current_stream=lambda device: current),
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda device: stream),
    )


class OnlyDlpack(Foreign):
    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream):
        """NumPy's own capsule, with the address of the data on the device."""
        with streams.on_device(self.device):
            streams.order(self.stream, stream)
        capsule = self.values.__dlpack__()
        kind = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = kind(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        c_void_p.from_address(tensor).value = self.address
        return capsule
