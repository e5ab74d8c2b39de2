"""The `loopwright compile` and `loopwright run` commands, for ONNX models."""

import re
import statistics
import timeit
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.text import Text
from typer import Argument, Option

import loopwright as lw
from loopwright.cli import options
from loopwright.cli.options import Compiler, Exact, ExportTarget, Library, LogToUse
from loopwright.errors import LoopwrightError

_Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="x=1,3,224,224",
        help="An input's shape, or one dimension as in batch=8. It may be repeated.",
    ),
]


def compile(
    model: Annotated[Path, Argument(metavar="MODEL.onnx", help="The model to compile.")],
    output: Library,
    shapes: _Shapes = None,
    tune: Annotated[
        float | None, Option(metavar="SECONDS", help="Tune the kernels for this long first.")
    ] = None,
    target: ExportTarget = "llvm",
    log: LogToUse = None,
    threads: Annotated[int | None, Option(help="Schedule for this many threads.")] = None,
    exact: Exact = True,
    name: Annotated[
        str | None, Option(help="The C function's name. For libresnet.so, the default is resnet.")
    ] = None,
    svg: Annotated[Path | None, Option(help="Draw the optimized graph in this file.")] = None,
    cc: Compiler = None,
) -> None:
    """Compile a model into one library, with its weights inside, and a C header.

    A dimension that --shape does not fix stays symbolic, and the library takes any size for it.

    For example: loopwright compile model.onnx -o libmodel.so --shape x=1,3,224,224 --tune 300
    """
    from loopwright.cli import arrays

    function = name or _function_name(output)
    header = options.require_exportable(output, [function], target, cc)
    options.require_separate([model, log], [output, header, svg])
    if not (_is_shared_library(output) or output.suffix in (".a", ".o")):
        raise LoopwrightError(f"cannot export to {output}: name a file such as libmodel.so.")
    options.require_log(log if tune is None else None)
    with _status(f"Reading {model}"):
        graph = lw.from_onnx(model, arrays.shapes(shapes or []))
    if reason := graph.obstacle or _python_step(graph):  # before any time is spent on tuning
        raise LoopwrightError(f"cannot export {model}: {reason}.")
    if tune is not None:
        print(_summary(graph.tune(target, tune, log, threads=threads, exact=exact)))
    executable = graph.compile(target, log, threads=threads, exact=exact, progress=True)
    with _status(f"Writing {output}"):
        executable.export_library(output, cc, function)
    if svg:
        graph.optimized(target).to_svg(svg)
    print(_summary(executable).partition(": ")[2])
    print(f"wrote {output} and {header}, with the function {function}")


def run(
    model: Annotated[Path, Argument(help="An ONNX file, or a library that was exported.")],
    inputs: Annotated[
        list[str] | None,
        Option(
            "--input",
            "-i",
            metavar="x=FILE.npy",
            help="An input's value, or a .npz file of them. Any that is not given is made up.",
        ),
    ] = None,
    shapes: _Shapes = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the outputs in this .npz file.")
    ] = None,
    repeat: Annotated[int, Option(min=1, help="Time this many runs.")] = 10,
    profile: Annotated[bool, Option("--profile", help="Show the time of each kernel.")] = False,
    target: Annotated[str, Option(help='"llvm" or "cuda".')] = "llvm",
    log: LogToUse = None,
    threads: Annotated[int | None, Option(help="Use this many threads, not all.")] = None,
    exact: Exact = True,
) -> None:
    """Run a model, and print its outputs and its time.

    For example: loopwright run model.onnx --input x=image.npy --profile
    """
    from loopwright.cli import arrays

    options.require_separate([model, log, *arrays.files(inputs or [])], [output])
    if output and output.suffix != ".npz":
        raise LoopwrightError(f"cannot save the outputs as {output}: name a .npz file.")
    if model.suffix in (".a", ".o"):
        raise LoopwrightError(f"cannot load {model}: only a .so file runs without being linked.")
    given, chosen = arrays.load(inputs or []), arrays.shapes(shapes or [])
    if _is_shared_library(model):
        if profile or log or not exact or target != "llvm":
            raise LoopwrightError(
                "--profile, --target, --log and --no-exact need the model, not a library."
            )
        runner: Any = _Library(lw.runtime.load_module(model).with_threads(threads))
        values = arrays.completed(given, arrays.sized(runner.inputs, given, chosen))
    else:
        options.require_log(log)
        known = {key: x.shape for key, x in given.items()} | chosen
        with _status(f"Reading {model}"):
            graph = lw.from_onnx(model, known)
        values = arrays.completed(given, graph.inputs)
        runner = graph.compile(target, log, threads=threads, exact=exact, progress=True)
    results = dict(zip(runner.outputs, runner.run(values), strict=True))
    seconds = statistics.median(timeit.repeat(lambda: runner.run(values), repeat=repeat, number=1))
    for key, result in results.items():
        print(f"{key}: {arrays.summary(result)}")
    print(f"{seconds * 1e3:.4g} ms, the median of {repeat} run{'s' * (repeat > 1)}")
    if profile:
        print(runner.profile(values, repeat))
    if output:
        arrays.save(output, results)


class _Library:
    """Adapts an exported library to the part of `Executable`'s interface that `run` uses."""

    def __init__(self, module: Any) -> None:
        self._module, params = module, module.signature.params
        self.inputs = {x.name: x._replace(shape=x.shape or ()) for x in params if not x.is_output}
        self.outputs = [params[n].name for n in module.signature.results]

    def run(self, values: dict[str, Any]) -> list[Any]:
        results = self._module(*(values[name] for name in self.inputs))
        return list(results) if isinstance(results, tuple) else [results]


def _python_step(graph: Any) -> str | None:
    """Describes the first step of a graph or of its regions that a library could not hold."""
    for node in graph.nodes:
        call = node.params.get("call")
        if node.kind.name == "HOST":
            return f"it has a step that runs in Python ({call})"
        if found := next(filter(None, map(_python_step, getattr(call, "regions", ()))), None):
            return found
    return None


def _status(text: str) -> Any:
    """Shows a spinner on a terminal, since a large model takes seconds to read or to write."""
    return Console(stderr=True).status(Text(text))


def _is_shared_library(path: Path) -> bool:
    return bool(re.search(r"\.so(\.\d+)*$", path.name))


def _function_name(library: Path) -> str:
    stem = library.name.partition(".")[0].removeprefix("lib")
    return re.sub(r"\W", "_", stem, flags=re.ASCII) if re.match("[A-Za-z]", stem) else "model"


def _summary(value: object) -> str:
    """Returns the text of a repr such as `<ClassName text>`."""
    return repr(value)[1:-1].partition(" ")[2]
