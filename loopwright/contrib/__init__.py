"""TVM's `tvm.contrib`: the helpers that its tutorials use to save and link modules."""

from loopwright.contrib import cc, utils

__all__ = ["cc", "utils"]
