"""The CPU back end: loop IR as LLVM IR, and the native runtime that kernels run on."""

__all__: list[str] = []
