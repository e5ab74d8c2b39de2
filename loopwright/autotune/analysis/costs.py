"""The numbers behind the analytic model for CPUs, and the files that hold them.

`loopwright calibrate` fits them to this machine. The package ships the files in `machines/`, and a
CPU that has none borrows from its nearest relative.

Times are in cycles. A *drag* is a slowdown: 0.1 makes something take 10% longer.
"""

from __future__ import annotations

import json
import math
import os
from functools import cache, lru_cache
from importlib import resources
from pathlib import Path
from string import digits
from typing import NamedTuple

from loopwright.cache import folder
from loopwright.errors import LoopwrightError
from loopwright.target import Target, cpus

FORMAT_VERSION = 1

_AMD = "znver"  # a CPU outside that family is more like Intel's


class CpuCosts(NamedTuple):
    """What things cost on one kind of CPU. Every number is positive."""

    hertz: float
    launch: float  # to start a parallel loop and join it, if the threads are awake

    # The share of each cache that a tile can fill, and the bytes a cycle that a core gets from it.
    usable_l1: float
    usable_l2: float
    usable_l3: float
    bandwidth_l1: float
    bandwidth_l2: float
    bandwidth_l3: float
    bandwidth_memory: float

    # Instructions.
    arithmetic_ports: float
    load_ports: float
    issue_width: float
    latency: float  # of one update of an accumulator
    loop: float  # to start a loop, and now and then to mispredict its end
    tile: float  # to go from one register tile to the next
    block: float  # to go from one block to the next
    division: float
    misprediction: float
    reload: float  # to store an accumulator, and load it for the next depth block
    straddling: float  # the extra cost of an unaligned load, as a share of an aligned one
    strided_lane: float  # instructions for each lane of a strided vector
    gathered_lane: float  # and of one with no stride
    shuffled_store: float  # the shuffles of a store, over those of a load
    masked_row: float  # to end a row in a masked vector
    masked_block: float  # and to find out in each block whether to
    fixed_edge: float  # for each clamped load, where partitioning knows the place of the edge
    tested_edge: float  # and where it does not
    partial_tile: float  # what the smallest part of a tile costs, as a share of a whole one
    tested_tile: float  # what tests or masks add to the cost of a tile
    decoded_store: float  # to write a vector of weights, and to bring it back from level 2
    code_drag: float  # for each instruction in a loop, as a long one is slow to decode
    load_drag: float  # of a loop that has a load for each multiply-add
    load_knee: float  # the loads for each multiply-add past which a loop slows in proportion
    depth_drag: float  # of a product whose vectors run along the depth
    row_drag: float  # for each row of a tile that shares nothing with the others
    pointer_drag: float  # of a tile with too many rows to keep their addresses in registers
    aliasing_drag: float  # of one whose rows overflow a set of the level 1 cache
    chain_drag: float  # of a long epilogue that has only one vector to work on
    hint_drag: float  # for each kind of prefetch

    # Waiting for memory.
    streams: float  # how many sequential streams the hardware prefetcher follows well
    ramp: float  # how many bytes into a run it starts to help
    near_ramp: float  # the share of that which counts from level 2
    restart: float  # until it follows a new run
    stream_drag: float  # for each further stream that is read at the same time
    eviction_drag: float  # where a line is evicted before the rest of it is used
    write_drag: float  # of an output, whose lines are read too
    rewrite_drag: float  # and are read again for each depth block
    burst_drag: float  # of reading a reused operand, which all arrives in one tile
    side_by_side: float  # the wait for several panels at once, over that for one after another
    exposed: float  # the share of waiting for level 3 or memory that arithmetic never hides
    exposed_reused: float  # the same for level 2, in a stage with reuse
    exposed_streamed: float  # and in one without
    prefetched: float  # the share of the wait for a panel that a prefetch saves
    overlap: float  # the arithmetic that it takes to hide one cycle of streaming
    in_flight: float  # bytes that can be on their way from memory while other stages compute
    hidden: float  # the share of the wait that those stages hide
    hidden_by_hints: float  # and if the next block is prefetched
    spill_drag: float  # for each doubling of temporaries that overflow the level 2 cache

    # Packing.
    copy: float  # for each vector
    transpose: float  # for each vector of a copy that transposes
    column_miss: float  # for each line of a walk down a column
    copy_drag: float  # of reading with no arithmetic to hide the wait
    copy_readback: float  # the share of the wait to read back a copy that overflows level 2

    # Threads.
    shared_line: float  # to write a line that another thread is writing
    shared_row: float  # and a row along which it moves, as the hardware then prefetches past it
    streamed_sharing: float  # the share of those that a stage with no reuse pays
    uneven: float  # the part of a block that one thread waits for, on average over symbolic sizes

    # Scatters and scans.
    miss_l2: float  # to reach a random line there
    miss_l3: float
    miss_memory: float
    repeated_float: float  # to update the element that was just updated
    repeated_integer: float
    scan_row: float  # to finish one row of a tile, which the next one waits for
    scan_vector: float  # for each vector of a running sum


class Calibration(NamedTuple):
    """The costs of one CPU, with what identifies it."""

    cpu: str  # LLVM's name
    vector_bytes: int
    caches: tuple[int, ...]
    costs: CpuCosts

    @staticmethod
    def of(target: Target, costs: CpuCosts) -> Calibration:
        return Calibration(target.cpu.name, target.vector_bytes, target.cpu.caches, costs)

    def to_json(self) -> str:
        costs = {name: float(f"{x:.4g}") for name, x in self.costs._asdict().items()}
        fields = {"version": FORMAT_VERSION, **self._asdict(), "costs": costs}
        return json.dumps(fields, indent=1) + "\n"

    @staticmethod
    def from_json(text: str | bytes, defaults: CpuCosts | None = None) -> Calibration:
        """Reads a file. `defaults` fill in the costs that the release that wrote it lacked."""
        fields = json.loads(text)
        if fields["version"] != FORMAT_VERSION:
            raise ValueError(f"its version is {fields['version']!r}, and not {FORMAT_VERSION}")
        known = (defaults._asdict() if defaults else {}) | fields["costs"]
        for name in CpuCosts._fields:
            if not (isinstance(known[name], int | float) and 1e-9 < known[name] < 1e12):
                raise ValueError(f"{name} must be a positive number, got {known[name]!r}")
        costs = CpuCosts(*map(known.get, CpuCosts._fields))
        return Calibration(fields["cpu"], fields["vector_bytes"], tuple(fields["caches"]), costs)


def own_file(target: Target) -> Path:
    """Returns where the calibration of this machine is kept. Machines may share the folder."""
    return folder() / "machines" / f"{target.cpu.name}-{8 * target.vector_bytes}.json"


def costs_of(target: Target) -> CpuCosts:
    """Returns this machine's calibrated costs if it is the target, or else shipped ones."""
    shipped, path = shipped_costs(target), own_file(target)
    if not _is_calibrated(target):
        return shipped
    try:
        return _parsed(path.read_bytes(), shipped).costs
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise LoopwrightError(
            f"cannot read the calibration {path}: {error!r}\n"
            "  Delete it, or run loopwright calibrate again."
        ) from error


def source_of(target: Target) -> str:
    """Says where the target's costs come from."""
    if _is_calibrated(target):
        return str(own_file(target))
    return f"the one shipped for {nearest_relative(target).cpu}; loopwright calibrate fits this CPU"


def _is_calibrated(target: Target) -> bool:
    return target.cpu == cpus.host() and os.path.isfile(own_file(target))  # noqa: PTH113


def shipped_costs(target: Target) -> CpuCosts:
    """Returns the costs of the target's nearest relative, fitted to the target's vector width."""
    nearest = nearest_relative(target)
    bandwidth = nearest.costs.bandwidth_l1 * target.vector_bytes / nearest.vector_bytes
    return nearest.costs._replace(bandwidth_l1=bandwidth)


def nearest_relative(target: Target) -> Calibration:
    """Finds a shipped CPU of the same name, vector width, family or size of level 2 cache."""

    def distance(other: Calibration) -> tuple[float, ...]:
        is_kin = other.cpu.rstrip(digits) == target.cpu.name.rstrip(digits)  # znver3 and znver4
        widths = abs(math.log2(other.vector_bytes / target.vector_bytes))
        caches = abs(math.log2(other.caches[1] / target.cpu.caches[1]))
        return other.cpu != target.cpu.name, widths, not is_kin, other.cpu.startswith(_AMD), caches

    return min(_shipped(), key=distance)


_parsed = lru_cache(8)(Calibration.from_json)


@cache
def _shipped() -> list[Calibration]:
    files = sorted((resources.files(__package__) / "machines").iterdir(), key=str)
    return [Calibration.from_json(file.read_bytes()) for file in files]
