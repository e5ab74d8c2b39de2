"""The CPU back end. It writes loop IR as LLVM IR. `native/` is the runtime that kernels use."""
