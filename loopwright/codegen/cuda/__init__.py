"""The GPU back end. It writes each kernel as CUDA C for NVRTC, and the launch code as LLVM IR."""
