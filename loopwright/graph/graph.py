"""`Graph`, the class that users hold. Each method hands its work to one of the subpackages.

The compiler is imported on first use, since building or differentiating a graph does not need it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from loopwright.graph.autodiff.transforms import Names, derivative_graph
from loopwright.graph.ir.dataflow import Dataflow
from loopwright.graph.ir.inputs import Inputs
from loopwright.graph.ir.printer import show
from loopwright.graph.ir.svg import picture
from loopwright.graph.passes import optimize
from loopwright.target import Target

if TYPE_CHECKING:
    from loopwright.autotune.database.records import LogPath
    from loopwright.graph.compile.likely_sizes import SizeList
    from loopwright.graph.compile.tuning import GraphTuning
    from loopwright.graph.runtime.executable import Executable


class Graph(Dataflow):
    """A model: named inputs and outputs, and the nodes between them. A graph never changes.

    `Graph(inputs, outputs, name="model")` takes a list of nodes from `input`. `outputs` is a value,
    a list of them, or a dict that names them.

    It holds only the nodes that the outputs need, so there is no dead code to remove, and the calls
    with `effects`, such as collectives. By default, those are the ones that were made on its inputs
    and that no earlier graph has taken.
    """

    obstacle: str | None = None
    """What keeps an imported model from being one graph, if anything does."""

    def gradient(self, inputs: Names = None, outputs: Names = None) -> Graph:
        """Returns a graph that gives `d_x`, the gradient of the outputs' sum by each input x.

        `inputs` and `outputs` name those that take part. By default, all floats do.
        """
        return derivative_graph(self, "gradient", inputs, outputs)

    def vjp(self, inputs: Names = None, outputs: Names = None) -> Graph:
        """Like `gradient`, with one more input `d_y` for each output y: the cotangent of y."""
        return derivative_graph(self, "vjp", inputs, outputs)

    def jvp(self, inputs: Names = None, outputs: Names = None) -> Graph:
        """Returns a graph that also takes a tangent `d_x` for each input x, and gives `d_y`."""
        return derivative_graph(self, "jvp", inputs, outputs)

    def optimized(self, target: Target | str | None = None) -> Graph:
        """Returns the graph after the passes, before it is cut into kernels."""
        return optimize(self, target)

    def compile(
        self,
        target: Target | str | None = None,
        log: LogPath = None,
        *,
        threads: int | None = None,
        exact: bool = True,
        progress: bool = False,
        state: Mapping[str, str] | None = None,
    ) -> Executable:
        """Compiles the graph to native code. Each kernel gets its schedule as in `lw.compile`.

        That is the best in `log`, or else the analytic model's pick. `progress` shows a bar.

        `state` maps inputs to the outputs that are their next values, as in
        `{"past_key_values.*": "present.*"}`. A `StatefulExecutable` then keeps them.
        """
        from loopwright.graph.compile.compiling import CompileOptions, compile_graph

        options = CompileOptions.of(target, log, threads, exact, progress)
        if state is None:
            return compile_graph(self, options)
        from loopwright.graph.compile.state import compile_with_state

        return compile_with_state(self, state, options)

    def tune(
        self,
        target: Target | str | None = None,
        seconds: float | None = 60,
        log: LogPath = None,
        *,
        trials: int | None = None,
        threads: int | None = None,
        exact: bool = True,
        progress: bool = True,
        inputs: Inputs | None = None,
        sizes: SizeList | None = None,
        seed: int = 0,
        cluster: Any = None,
    ) -> GraphTuning:
        """Tunes the kernels within one budget, which goes where the time goes.

        The records go to `log`, where `compile` finds them. `inputs` are typical ones. `sizes`
        lists the values of symbolic sizes that matter, by name: `[{"length": 16}, {"length": 256}]`
        or `{"length": [16, 256]}`. The other options are those of `autotune.tune`.

        A profile says where the time goes. If compiling for it would take over half the budget,
        estimates do. At least one schedule is measured, however small the budget.
        """
        from loopwright.graph.compile.compiling import CompileOptions
        from loopwright.graph.compile.tuning import tune_graph

        options = CompileOptions.of(target, log, threads, exact, progress)
        return tune_graph(self, options, seconds, trials, inputs, sizes, seed, cluster)

    def to_svg(self, path: str | os.PathLike[str] | None = None) -> str:
        """Draws the graph as SVG, and also writes that to `path` if one is given."""
        return picture(self, path)

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def __repr__(self) -> str:
        return show(self)
