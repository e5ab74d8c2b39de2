"""The entry point of `torch.compile`. It has AOTAutograd trace Dynamo's graph to ATen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from loopwright.bridges.torch.autocasting import autocast_fused_layers
from loopwright.bridges.torch.decompositions import decompositions
from loopwright.bridges.torch.gpus import obstacle
from loopwright.bridges.torch.interpolation import eager_interpolation
from loopwright.bridges.torch.options import Options
from loopwright.bridges.torch.specializing import Specializer
from loopwright.bridges.torch.symbols import Forms


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one graph for `torch.compile`. Native code is made when the graph first runs.

    CUDA tensors compile for the GPU that holds them.

    The options are `target`, `log`, `threads` and `exact`, as in `Graph.compile`; `tune`, the
    seconds to tune each graph for on its first run; and `freeze`, which makes constants of
    parameters and buffers where no gradient is needed.
    """
    chosen = Options.of(mode, options)
    forms: Forms = {}  # the backward graph takes tensors in the forms that the forward one gave

    def for_inference(aten: fx.GraphModule, _: Sequence[Any]) -> Specializer:
        return Specializer(aten, chosen, forms, _weights() if chosen.freeze else ())

    # Operators on other devices stay in PyTorch, where they are faster if not decomposed.
    devices = {x.device for x in examples if isinstance(x, torch.Tensor)}
    compiles = not examples or not all(map(obstacle, devices))
    trace = aot_autograd(
        fw_compiler=lambda aten, _: Specializer(aten, chosen, forms),
        inference_compiler=for_inference,
        decompositions=dict(decompositions()) if compiles else {},
        partition_fn=min_cut_rematerialization_partition,
    )
    autocast_fused_layers(module)
    with eager_interpolation():
        compiled: Callable[..., Any] = trace(module, examples)
    return compiled


def _weights() -> list[int]:
    """Returns the positions of the parameters and buffers that the traced graph never writes."""
    traced: Any = TracingContext.get().fw_metadata
    changed = set(traced.mutated_inp_runtime_indices)
    return [n for n in traced.static_input_indices if n not in changed]
