"""The PyTorch bridge: the back end of `torch.compile(model, backend="loopwright")`, and `wrap`."""

# To support another operator, add a function to `converters/`, whose `__init__.py` shows how.
#
# A captured graph passes through these modules:
#   capture       has AOTAutograd trace it to ATen operators, with our `decompositions`
#   specializing  compiles it on its first call, and again if frozen weights change
#   metadata      finds each node's layout, whose sizes `symbols` translates
#   partitioning  decides which operators compile, and groups them into stages
#   subgraphs     converts and compiles one stage
#   gpus          calls a stage on CUDA tensors, as `subgraphs` does on the CPU
#   stitching     joins the stages, and the operators left to PyTorch, into one function

from loopwright.bridges.torch.capture import backend
from loopwright.bridges.torch.reporting import Report, report
from loopwright.bridges.torch.wrapping import wrap

__all__ = ["Report", "backend", "report", "wrap"]
