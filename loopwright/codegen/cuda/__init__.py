"""The GPU back end: each kernel as CUDA C, which NVRTC compiles, and LLVM code to launch them."""

__all__: list[str] = []
