"""A set of compiled functions that Python can call."""

from __future__ import annotations

import copy
import os
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from loopwright import libcuda
from loopwright.errors import LoopwrightError, SizeError
from loopwright.files import as_path
from loopwright.runtime import gpu, outputs, streams
from loopwright.runtime.arguments import MISSING, Arguments
from loopwright.runtime.device_arguments import DeviceArguments
from loopwright.runtime.devices import Device
from loopwright.runtime.entry import DECLINED, decline, fast_entry
from loopwright.runtime.library import Library, load_library, valid_threads
from loopwright.runtime.signature import Signature, Status
from loopwright.runtime.timing import Timing, seconds_of, time_batches

_HINTS = {  # by a word in the name of the driver's error
    "PTX": "It may be built for a later architecture, or driver, than this machine's.",
    "CAPTURE": "Call it once before you capture a CUDA graph, and pass only arrays on the GPU.",
}


class Module:
    """Compiled functions. `module(a, b, c)` calls the first, and `module[name]` gives any other.

    Contiguous arrays are passed with no copy, and outputs are written in place. A call that leaves
    out all the outputs allocates them, and returns the single output or a tuple. A call releases
    the GIL, and several threads may call at once. A module can be pickled.

    On a GPU, a call queues its work on `stream=`, or else on the current stream of its arrays'
    library, and returns. Arrays on the CPU are copied there and back.
    """

    def __init__(self, signatures: Sequence[Signature], library: Library | str) -> None:
        """`library` is the native code, or else the reason why it cannot run here."""
        self._signatures = signatures
        self._library = library
        self._select(0, 0)

    @property
    def entry_name(self) -> str:
        """The name of the function that calling the module runs."""
        return self._signatures[self._position].name

    @property
    def signature(self) -> Signature:
        """The signature. Each of its `params` has a `name`, `dtype`, `shape` and `is_output`."""
        return self._signatures[self._position]

    @property
    def imported_modules(self) -> list[Any]:
        """The source of the device code, which only a module from `build` has."""
        return []

    def __call__(self, *args: object, threads: int | None = None, stream: object = None) -> Any:
        if threads is not None:
            return self.with_threads(threads)(*args, stream=stream)
        if status := (self._entry(*args) if stream is None else self._enter(args, stream)):
            if status != DECLINED:
                self._check(status, args)
            if len(args) == self.signature.input_count < len(self.signature.params):
                return self._returning(args, stream)
            arguments = self._arguments(args)
            self._run(arguments, 1, stream)
            arguments.write_back()
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (bytes(self._native().content), self.entry_name, self._threads or None)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getitem__(self, name: str) -> Self:
        names = [signature.name for signature in self._signatures]
        if name not in names:
            raise LoopwrightError(f"no function is named {name!r}. There is: {', '.join(names)}.")
        return self._variant(names.index(name), self._threads)

    def with_threads(self, threads: int | None) -> Self:
        """Returns the same module with calls on that many threads. None means the default."""
        return self._variant(self._position, valid_threads(threads))

    def time_evaluator(
        self,
        func_name: str | None = None,
        dev: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., Timing]:
        """Returns a function that takes the kernel's arguments and times it, from native code.

        After one call to warm up, it times `repeat` batches of `number` calls. A batch is made
        longer until it lasts `min_repeat_ms`. On a GPU, events time the work there.
        """
        if number < 1 or repeat < 1:
            raise LoopwrightError(f"number and repeat must be at least 1, got {number}, {repeat}.")
        function = self if func_name is None else self[func_name]

        def evaluate(*args: Any) -> Timing:
            arguments = function._arguments(args, dev.id if isinstance(dev, Device) else 0)

            def batch(times: int) -> float:
                if isinstance(arguments, DeviceArguments):
                    work = partial(function._run, arguments, times, streams.DEFAULT)
                    return gpu.seconds_of(arguments.device, work)
                return seconds_of(partial(function._run, arguments, times))

            if isinstance(arguments, DeviceArguments):
                batch(1)  # so that the call to warm up is the second, which makes any CUDA graph
            timing = time_batches(batch, number, repeat, min_repeat_ms / 1e3)
            arguments.write_back()
            return timing

        return evaluate

    def call_unchecked(self, words: Sequence[int], device: int, stream: int) -> None:
        """Queues a GPU's function on a stream's handle, and checks no argument.

        `words` has the address or integer for each of the signature's `params`, then its `sizes`.
        """
        library, slots = self._native(), struct.pack(f"{len(words)}q", *words)
        with streams.on_device(device):
            self._check(library.repeat(library.addresses[self._position][0], slots, stream, 1))

    def _enter(self, args: Sequence[Any], stream: Any) -> int:
        if stream is None:
            return self._entry(*args)
        return self._entry(*args, stream=stream) if self.signature.is_for_gpu else DECLINED

    def _returning(self, inputs: Sequence[Any], stream: Any) -> Any:
        params, given = self.signature.params, iter(inputs)
        args = [MISSING if param.is_optional else next(given) for param in params]
        # The fast path checks the inputs itself, so outputs of a fixed shape need no slow path.
        like = outputs.first_array([args[n] for n in self._input_arrays])
        is_quick = self._fixed_shapes and outputs.is_known_array(like)
        arguments = None if is_quick else self._arguments(args)
        shapes = arguments.shapes if arguments else self._fixed_shapes
        filled, finishes = list(args), {}
        for n in (n for n in shapes if params[n].is_optional):
            if min(shapes[n], default=0) < 0:
                self._check(Status.BAD_SIZE, args)
            filled[n], finishes[n] = outputs.new_array(like, shapes[n], params[n].dtype)
        if (status := self._enter(filled, stream)) != DECLINED:
            self._check(status, args)
        else:
            arguments = arguments or self._arguments(args)
            arguments.add_outputs({n: filled[n] for n in finishes})
            self._run(arguments, 1, stream)
            arguments.write_back()
        results = [finish(filled[n]) for n, finish in finishes.items()]
        if self.signature.allocated:
            allocated = {n - min(finishes): x for n, x in self.signature.allocated}
            results = outputs.adopted(results, allocated, like)
        return results[0] if len(results) == 1 else tuple(results)

    def _variant(self, position: int, threads: int) -> Self:
        if (position, threads) not in self._variants:
            self._variants[position, threads] = variant = copy.copy(self)
            variant._select(position, threads)
        return self._variants[position, threads]

    def _select(self, position: int, threads: int) -> None:
        self._position, self._threads = position, threads
        self._variants: dict[tuple[int, int], Self] = {}
        params = list(enumerate(self.signature.params))
        self._input_arrays = [n for n, x in params if x.shape is not None and not x.is_optional]
        shapes: dict[int, Any] = {n: x.shape for n, x in params if x.is_optional}
        is_fixed = all(isinstance(extent, int) for shape in shapes.values() for extent in shape)
        self._fixed_shapes: dict[int, tuple[int, ...]] = shapes if is_fixed else {}
        self._entry: Callable[..., int] = decline
        if isinstance(self._library, Library):
            self._entry = fast_entry(self._library, position, threads)

    def _native(self) -> Library:
        if isinstance(self._library, str):
            raise LoopwrightError(self._library)
        return self._library

    def _arguments(self, args: Sequence[Any], device: int = 0) -> Arguments:
        signature = self.signature
        _, extents = self._native().addresses[self._position]
        if signature.is_for_gpu:
            return DeviceArguments(signature, extents, args, device)
        return Arguments(signature, extents, args)

    def _run(self, arguments: Arguments, times: int, stream: Any = None) -> None:
        call, _ = self._native().addresses[self._position]
        repeat = partial(self._native().repeat, call, arguments.slots.ctypes.data)
        if isinstance(arguments, DeviceArguments):
            with arguments.queue(stream) as handle:
                self._check(repeat(handle, times), arguments)
        elif stream is not None:
            raise LoopwrightError(f"{self.entry_name} runs on the CPU, so it takes no stream.")
        else:
            self._check(repeat(self._threads, times), arguments)

    def _check(self, status: int, given: Sequence[Any] | Arguments = ()) -> None:
        if status == Status.OK:
            return
        if status >= Status.DRIVER_ERROR:
            cause = libcuda.describe(status - Status.DRIVER_ERROR)
            hints = "".join(f"\n  {hint}" for word, hint in _HINTS.items() if word in cause)
            raise LoopwrightError(f"{self.entry_name}: the CUDA driver failed: {cause}{hints}")
        if status == Status.BAD_SIZE:
            raise self._size_error(given)
        checks = "\n    ".join(self.signature.checks)
        reasons: dict[int, str] = {
            Status.OUT_OF_MEMORY: "out of memory for its temporary buffers.",
            Status.INDEX_OUT_OF_RANGE: f"an index is out of range.\n  It checks:\n    {checks}",
            Status.UNSUPPORTED_CPU: "this CPU lacks instructions that the library was built with.",
            Status.NO_DRIVER: "the CUDA driver is missing, or is for a CUDA before 13.",
            Status.TOO_MANY_BLOCKS: "at these sizes a grid is too large. The limit is 65,535 "
            "blocks along blockIdx.y and z, and 2**31 - 1 along x.",
        }
        raise LoopwrightError(f"{self.entry_name}: {reasons[status]}")

    def _size_error(self, given: Sequence[Any] | Arguments) -> SizeError:
        if not (conditions := self.signature.conditions):
            return SizeError(f"{self.entry_name}: a size is negative, or too large.")
        if given and not isinstance(given, Arguments):
            given = self._arguments(given)
        sizes = given.sizes.items() if isinstance(given, Arguments) else ()
        here = " and ".join(f"{name} is {value}" for name, value in sizes)
        listed = "\n    ".join(conditions)
        return SizeError(
            f"{self.entry_name}: the sizes do not fit{f', as {here}' * bool(here)}.\n"
            f"  It needs:\n    {listed}"
        )

    def __repr__(self) -> str:
        functions = (f"{x.name}({', '.join(p.name for p in x.params)})" for x in self._signatures)
        return f"<{type(self).__name__} {'; '.join(functions)}>"


def load_module(path: str | os.PathLike[str]) -> Module:
    """Loads a library that `export_library` wrote. It runs native code, so trust the file."""
    try:
        content = (file := as_path(path)).read_bytes()
    except OSError as error:
        raise LoopwrightError(f"cannot read {file}: {error.strerror}.") from error
    library = load_library(content, str(file))
    return Module(library.signatures, library)


def _unpickled(content: bytes, name: str, threads: int | None) -> Module:
    library = load_library(content, "a pickled library")
    return Module(library.signatures, library)[name].with_threads(threads)
