"""`te.decl_tensor_intrin`, with which users declare an intrinsic of their own."""

from __future__ import annotations

import keyword
import numbers
import re
from collections.abc import Mapping, Sequence
from math import prod

from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Cast, Reduce, as_int
from loopwright.ir.limits import MAX_INTRINSIC_AXES, MAX_INTRINSIC_TILE
from loopwright.ir.ranges import Range
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import proves
from loopwright.ir.stmt import CFunction
from loopwright.ir.tensor import Compute, Operation, Placeholder, Tensor
from loopwright.ir.visit import loads
from loopwright.schedule.intrinsics.intrinsic import LLVM_INTRINSIC, Intrinsic, shape_of
from loopwright.te.externs import LibraryPath, c_function

_FEATURE = re.compile(r"[a-z0-9][a-z0-9._-]*")
_STATEMENTS = ("barrier", "extern", "prefetch")  # of printed loops, which a call must not look like


def decl_tensor_intrin(
    op: Operation | Tensor | Sequence[Tensor],
    implementation: str,
    name: str = "tensor_intrin",
    *,
    library: LibraryPath = None,
    features: Sequence[str] = (),
    ranges: Mapping[Tensor, tuple[int, int]] | None = None,
) -> Intrinsic:
    """Declares code that does the work of a small `te.compute`, for `tensorize` on a CPU.

    The code is first compiled by a build, or by `lw.check(intrinsic)`, which also tests it.

    Args:
        op: The definition, which reads only placeholders and has fixed shapes. A list such as
            `[a, b, c]` also gives the order of the inputs. By default it is that of first use.
        implementation: The name of an LLVM intrinsic or of a C function, or the text of LLVM IR.
        name: What printed loops and errors call it.
        library: The shared library that has the C function. By default, it is loaded already.
        features: What the CPU must have, under LLVM's names, such as `["avx2"]`.
        ranges: The least and the greatest value for which the code is right, for integer inputs.
    """
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise LoopwrightError(f'an intrinsic needs a name such as "dot4", got {name!r}.')
    if keyword.iskeyword(name) or name in _STATEMENTS:
        raise LoopwrightError(
            f"{name} is a word of printed loops. Give the intrinsic another name."
        )
    inputs, output = _tiles(op, name)
    code = _code(implementation, library, name)
    made = Intrinsic(name, inputs, output, code, _features(features), _ranges(ranges, inputs, name))
    _require_one_value(made)
    _require_fixed(made)
    _require_plain_reads(made)
    return made


def _tiles(op: object, name: str) -> tuple[tuple[Tensor, ...], Tensor]:
    """Returns the inputs in the order of a call, and the output."""
    given = list(op) if isinstance(op, list | tuple) else []
    output = given[-1] if given else op.output(0) if isinstance(op, Operation) else op
    if not isinstance(output, Tensor) or not isinstance(output.op, Compute):
        raise LoopwrightError(f"{name} must be defined by a te.compute, got {output!r}.")
    if (count := output.op.num_outputs) > 1:
        raise LoopwrightError(f"{name} must have one output, and {output.op.name} has {count}.")
    read = output.op.input_tensors
    for tensor in read:
        if not isinstance(tensor.op, Placeholder):
            raise LoopwrightError(
                f"{name} reads {tensor.name}, which is not a placeholder.\n"
                "  Write the definition as one te.compute, with at most one reduction."
            )
    inputs = tuple(given[:-1]) if len(given) > 1 else read
    is_listed = all(isinstance(x, Tensor) for x in inputs) and set(inputs) == set(read)
    if not is_listed or len(inputs) != len(read):
        listed = ", ".join(x.name for x in (*read, output))
        raise LoopwrightError(f"list each input of {name} once, and then its output: [{listed}].")
    return inputs, output


def _code(implementation: object, library: LibraryPath, name: str) -> CFunction | str:
    text = implementation if isinstance(implementation, str) and "\0" not in implementation else ""
    if text.isidentifier():
        return c_function(text, library)
    if not (LLVM_INTRINSIC.fullmatch(text) or re.search(r"\bdefine\s", text)):
        raise LoopwrightError(
            f"the implementation of {name} must be a string, got {implementation!r:.80}. Give\n"
            '  the name of a C function, with library=, such as "gemm_4x8",\n'
            '  the name of an LLVM intrinsic, such as "llvm.x86.avx2.pmadd.wd",\n'
            '  or LLVM IR that defines a function, as in "define <8 x i32> @dot(...) {...}".'
        )
    if library is not None:
        raise LoopwrightError(f"{name} is written in LLVM, and library= is only for a C function.")
    return text


def _features(given: object) -> tuple[str, ...]:
    if isinstance(given, list | tuple) and all(isinstance(x, str) for x in given):
        names = tuple(dict.fromkeys(x.removeprefix("+") for x in given))
        if all(map(_FEATURE.fullmatch, names)):
            return names
    raise LoopwrightError(f'features must be a list of names such as ["avx2"], got {given!r}.')


def _ranges(given: object, inputs: Sequence[Tensor], name: str) -> dict[Tensor, Range]:
    if not isinstance(given, Mapping | None):
        raise LoopwrightError(f"ranges must be a dict such as {{b: (-64, 64)}}, got {given!r}.")
    ranges: dict[Tensor, Range] = {}
    for tensor, ends in (given or {}).items():
        if not isinstance(tensor, Tensor) or tensor not in inputs:
            raise LoopwrightError(f"ranges has {tensor!r}, which is not an input of {name}.")
        if tensor.type.is_float or tensor.dtype == "bool":
            raise LoopwrightError(
                f"only integers have ranges, and {tensor.name} is {tensor.dtype}."
            )
        least, most = tensor.type.limits
        match ends:
            case [numbers.Integral() as low, numbers.Integral() as high] if (
                least <= int(low) <= int(high) <= most
            ):
                ranges[tensor] = int(low), int(high)
            case _:
                raise LoopwrightError(
                    f"the range of {tensor.name} must be two integers (low, high), with "
                    f"{least} <= low <= high <= {most}, got {ends!r}."
                )
    return ranges


def _require_one_value(own: Intrinsic) -> None:
    """Refuses what could not be called again and again on a running total."""
    (value,), node = own.definition.body, own.definition.reduction
    if node is None:
        return
    if len(node.values) > 1:
        raise LoopwrightError(f"{own.name} reduces {len(node.values)} values, and may reduce one.")
    if isinstance(value, Cast) and value.value is node and value.type.is_half:
        raise LoopwrightError(
            f"{own.name} keeps its running total in {node.dtype}, and then rounds it to "
            f'{value.dtype}.\n  Convert its operands with .astype("{node.dtype}"). It will still '
            f"match a sum of {value.dtype}."
        )
    if not isinstance(value, Reduce):
        raise LoopwrightError(
            f"{own.name} does more after its reduction: `{value}`.\n"
            "  Define only the reduction. A stage that it tensorizes may have any epilogue."
        )


def _require_fixed(own: Intrinsic) -> None:
    for axis in own.axes:
        if not as_int(axis.extent) or as_int(axis.begin) != 0:
            raise LoopwrightError(
                f"{axis.name} of {own.name} must run from 0 to a fixed extent of 1 or more, and it "
                f"runs from {axis.begin} to {axis.begin + axis.extent}."
            )
    if not 0 < len(own.axes) <= MAX_INTRINSIC_AXES:
        raise LoopwrightError(
            f"{own.name} has {len(own.axes)} axes, and must have 1 to {MAX_INTRINSIC_AXES}."
        )
    for tile in own.tiles:
        if not 0 < prod(shape_of(tile)) <= MAX_INTRINSIC_TILE:
            raise LoopwrightError(
                f"{tile.name} of {own.name} has the shape {tile.shape}. It must be fixed, with "
                f"1 to {MAX_INTRINSIC_TILE:,} elements.\n  For whole arrays, use te.extern."
            )
    if scalars := own.definition.scalars:
        raise LoopwrightError(
            f"{own.name} uses the scalar {scalars[0].name}, and an intrinsic takes only tiles.\n"
            "  Make it a placeholder of shape ()."
        )


def _require_plain_reads(own: Intrinsic) -> None:
    """Refuses a read that lowering could not gather: it stores each operand at its indices."""
    scope = Scope().over(own.axes)
    for load in loads(own.term):
        if any(i.reads for i in load.indices):
            raise LoopwrightError(f"in {own.name}, the indices of `{load}` must not read data.")
        if not proves(scope, arith.in_bounds(load)):
            raise LoopwrightError(
                f"in {own.name}, `{load}` must stay inside the shape {load.source.extents} at "
                "every point, even under a condition."
            )
        points = prod(as_int(x.extent) or 0 for x in load.variables if isinstance(x, Axis))
        if points > MAX_INTRINSIC_TILE:
            raise LoopwrightError(
                f"in {own.name}, the axes of `{load}` have {points:,} points, and the limit is "
                f"{MAX_INTRINSIC_TILE:,}."
            )
