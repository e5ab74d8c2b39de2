"""The array: NumPy's mutable semantics, over values that may be traced and so cannot change.

An array is a view of a *cell*, which holds a value. While that is a NumPy array, writes go straight
into it. Once a traced value is involved, a write gives the cell a new value. Either way, every view
of the cell sees it, as in NumPy.

A traced value has no memory, so its cell keeps the strides that NumPy's array would have. They
decide only whether a reshape is a view.

Under `jit`, a cell may hold a deferred value. Once that has been computed, it becomes the cell's
memory. Deferred values may also read that memory, so each write asks them to let go of it first.
"""

from __future__ import annotations

import gc
import weakref
from enum import Enum, auto
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Traced, Value, compact
from loopwright.graph.ir.tracers import Tracer, primal, unwrap_closed
from loopwright.numpy._core.devices import OnDevice, current_gpu, on_host
from loopwright.numpy._core.scopes import Loan, current
from loopwright.numpy._core.storage import Original, has_other_names
from loopwright.numpy._core.tracing import Deferred, computed, current_recorder
from loopwright.numpy._core.views import (
    READ_ONLY,
    ReadOnly,
    Reshaped,
    Strides,
    View,
    blank,
    laid_out,
    replaced,
    seen,
    stand_in,
    unless_row_major,
)

NUMBERS = (bool, int, float)
Memory = np.ndarray


class Role(Enum):
    ARRAY = auto()
    SCALAR = auto()  # stands for a NumPy scalar, which `+=` replaces and does not change
    NUMBER = auto()  # stands for a Python number, which also takes the dtype of what it meets


class Cell:
    __slots__ = ("is_shared", "loan", "original", "reader", "strides", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.loan: Loan | None = None
        self.is_shared = False  # whether its memory can be written without it, and so is never lent
        self.strides: Strides = None  # of a traced value
        self.original: Original | None = None  # of an argument that is differentiated by
        self.reader: weakref.ref[Deferred] | None = None  # the one whose value is its memory


class BaseArray:
    """The state of an `ndarray`, which adds NumPy's methods to it."""

    __slots__ = ("_cell", "_dtype", "_role", "_seen", "_shape", "_views")

    _public: type[Any]  # the class of new arrays
    _cell: Cell
    _views: tuple[View, ...]
    _seen: tuple[Any, Any]  # if it has views: a value of the cell, and what they make of it
    _role: Role
    _shape: tuple[int, ...]
    _dtype: np.dtype[Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        if np.dtype(dtype) != self._dtype:
            raise AttributeError("the dtype of an array cannot change. Use view or astype.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        other = viewed(self, Reshaped(stand_in(self._shape).reshape(shape).shape))
        if other._cell is not self._cell:
            raise AttributeError("this shape needs a copy of the elements. Use reshape.")
        self._views, self._seen, self._shape = other._views, other._seen, other._shape


def new_array(value: Any, role: Role = Role.ARRAY) -> Any:
    """An array of a cell of its own."""
    array = object.__new__(BaseArray._public)
    array._cell, array._views, array._role = Cell(value), (), role
    array._shape, array._dtype = value.shape, value.dtype
    return array


def sharing(array: Array) -> Any:
    """An array of memory that something else has too."""
    made = new_array(array)
    made._cell.is_shared = True
    return made


def standing_for(x: Any, value: Value) -> Any:
    """An array of a traced value, which acts as `x` does."""
    array = new_array(value, role_of(x))
    array._cell.strides = strides_of(x)
    return array


def whole_of(cell: Cell) -> Any:
    """An array of all the elements of a cell."""
    array = new_array(cell.value)
    array._cell = cell
    return array


def wrapped(value: Any) -> Any:
    """A result as users get it. As in NumPy, one without dimensions is a scalar."""
    if value.shape:
        return new_array(value)
    value = unless_deferred(value)
    return new_array(value, Role.SCALAR) if isinstance(value, Traced) else value[()]


def unless_deferred(value: Any) -> Any:
    """For a scalar, which Python code must get as NumPy's own. Only a dry run can do without."""
    return known(value) if isinstance(value, Deferred) and not value.recorder.is_dry else value


def peek(x: Any) -> Any:
    """What an array holds now. Anything else stays as it is."""
    if not isinstance(x, BaseArray):
        return x
    kind = type(root := (cell := x._cell).value)
    if kind is not Memory and not (kind is Tracer and root.mode.is_open):
        root = _root(cell)
    if cell.original is not None:
        cell.original.on_read()
    if not x._views:
        return root
    if x._seen[0] is root:
        return x._seen[1]
    value = seen(x._views, root)
    if _stays_current(value, root):
        x._seen = root, value
    return value


def _root(cell: Cell) -> Any:
    """The value of a cell, in the form that can be used here and now."""
    root = held = cell.value
    if type(root) is Tracer:
        if root.mode.is_open:
            return root
        root = unwrap_closed(root)
    if isinstance(root, Deferred):
        if root.value is None and root.recorder.is_deferring():
            return root
        memory = _taken(root, cell.strides)
        if cell.value is held:  # or else another thread has been quicker
            cell.value, cell.reader = memory, weakref.ref(root) if memory is root.value else None
        root = cell.value
    if type(root) is OnDevice and current_gpu() is None:  # outside the block, it comes home
        cell.value = root = np.array(root)
    return root


def _taken(deferred: Deferred, strides: Strides) -> Any:
    """The value as memory for a cell. Several may hold it, and all but the first get a copy."""
    if type(value := deferred.computed()) is not np.ndarray:
        return value
    if strides is not None or deferred.is_taken:
        return laid_out(value, strides)
    deferred.is_taken = True
    return value


def _recall(cell: Cell) -> None:
    """Makes sure that no deferred value reads the memory of a cell any more."""
    if (reference := cell.reader) is None or (reader := reference()) is None:
        return
    recorder = reader.recorder
    if recorder is current_recorder():  # which may well be the last to need it
        del reader
        recorder.flush()
    if (reader := reference()) is not None:
        recorder.release(reader)
    cell.reader = None


def _stays_current(value: Any, root: Any) -> bool:
    """Whether a view of `root` will follow any writes to it."""
    if type(root) is not np.ndarray:
        return not isinstance(root, Deferred)  # whatever is kept has to be computed
    return type(value) is np.ndarray and np.may_share_memory(value, root)


def value_of(x: Any) -> Any:
    """As `peek`, for a value that a tape may keep: no later write will change it."""
    value = peek(x)
    if type(value) is not np.ndarray or (scope := current()) is None or scope.loan is None:
        return value
    if not isinstance(x, BaseArray) or (cell := x._cell).is_shared:
        is_frozen = not value.flags.writeable and value.base is None
        return value if is_frozen else duplicate(value)
    if cell.loan is None or cell.loan.is_over:
        cell.loan = scope.loan
    return value


def duplicate(array: Array) -> Array:
    if array.flags.writeable:
        return array.copy("K")
    return np.broadcast_to(compact(array).copy("K"), array.shape)


def share(x: BaseArray) -> None:
    """Comes before the memory of `x` is handed to what may write it at any time."""
    concrete(x)  # so that it has memory
    writable(x)  # it takes back a loan
    x._cell.is_shared = True


def role_of(x: Any) -> Role:
    if isinstance(x, BaseArray):
        return x._role
    if type(x) in NUMBERS:
        return Role.NUMBER
    return Role.SCALAR if isinstance(x, np.generic) else Role.ARRAY


def viewed(x: BaseArray, view: View) -> Any:
    """`view` of an array, sharing its elements if NumPy's would."""
    value = view(source := peek(x))
    if type(source) is np.ndarray and type(value) is not np.ndarray:
        value = view(value_of(x))
    if x._role is not Role.ARRAY:
        if type(view) is ReadOnly:
            return viewed(new_array(snapshot(source)), view)
        return new_array(snapshot(value)) if value.shape else x
    if type(view) is Reshaped and value.size and _is_copied(x, view, source, value):
        return new_array(value)
    array = object.__new__(BaseArray._public)
    array._cell, array._views, array._role = x._cell, (*x._views, view), Role.ARRAY
    root = unwrap_closed(x._cell.value)
    is_copy = type(root) is np.ndarray and type(value) is not np.ndarray
    array._seen = (None, None) if is_copy or isinstance(root, Deferred) else (root, value)
    array._shape, array._dtype = value.shape, x.dtype
    return array


def _is_copied(x: BaseArray, view: Reshaped, source: Any, value: Any) -> bool:
    if type(source) is np.ndarray:
        return not np.may_share_memory(value, source)
    if strides_of(x) is None:
        return False
    try:
        layout_of(x).reshape(view.shape, copy=False)
    except ValueError:
        return True
    return False


def layout_of(x: BaseArray) -> Array:
    """An array with the strides and flags of `x`."""
    if type(root := unwrap_closed(x._cell.value)) is not np.ndarray:
        root = blank(root.shape, root.dtype, x._cell.strides)
    for view in x._views:
        root = view(root)
        root = root if type(root) is np.ndarray else blank(root.shape, root.dtype)
    return root


def strides_of(x: Any) -> Strides:
    if isinstance(x, BaseArray):
        if not (x._views or type(unwrap_closed(x._cell.value)) is np.ndarray):
            return x._cell.strides
        x = layout_of(x)
    return unless_row_major(x) if isinstance(x, np.ndarray) else None


def assign(x: BaseArray, new: Value, within: tuple[View, ...] = ()) -> None:
    """Broadcasts `new`, of the dtype of `x`, into its elements or into those `within` it."""
    if has_memory := type(_root(cell := x._cell)) is np.ndarray:
        new = unless_deferred(new)
    if not (within or isinstance(new, Traced)) and (target := writable(x)) is not None:
        target[...] = new
        return
    if type(cell.value) is np.ndarray:
        if not cell.value.flags.writeable:
            raise ValueError(READ_ONLY)
        cell.strides = unless_row_major(cell.value)
    is_seen = cell.is_shared and has_other_names(cell)
    if is_seen and type(new) is Tracer and _is_still_seen(cell):
        raise LoopwrightError(
            "this array shares its memory with a plain NumPy array, which would lose the "
            "derivative of what is written.\n  Write to a copy, made with np.array, or take "
            "lw.stop_gradient of the value."
        )
    old, views = unwrap_closed(cell.value), (*x._views, *within)
    if recorder := current_recorder():
        recorder.note_write(cell, views, new)
    value = replaced(views, snapshot(old) if views else old, new)
    if is_seen and type(value) is not Tracer:
        cell.value[...] = known(value)
    else:
        cell.value, cell.reader = snapshot(unless_deferred(value) if has_memory else value), None


def _is_still_seen(cell: Cell) -> bool:
    """`has_other_names`, less garbage and the views that the cell's own arrays keep. It is slow."""
    gc.collect()
    for x in gc.get_referrers(cell):
        if isinstance(x, BaseArray):
            x._seen = None, None
    return has_other_names(cell)


def writable(x: BaseArray) -> Array | None:
    """The memory of `x`, for NumPy to write into, or None if `x` is traced."""
    root: Array = _root(cell := x._cell)
    if type(root) is not np.ndarray:
        return None
    if cell.reader is not None:
        _recall(cell)
    is_lent = cell.loan is not None and not cell.loan.is_over and root.flags.writeable
    if root is not cell.value or is_lent:
        cell.value, cell.loan = (root := root.copy("K")), None  # a tape may hold the old one
    if not x._views:
        return root
    target = peek(x)
    is_shared = type(target) is np.ndarray and (x._seen[0] is root or not target.size)
    return target if is_shared else None


def snapshot(value: Any) -> Any:
    """`value`, safe from later writes."""
    return value.copy("K") if type(value) is np.ndarray else value


def concrete(x: Any, purpose: str | None = None) -> Any:
    """The NumPy value of an array. Under `jit`, whatever is pending is computed for it.

    A `purpose` names what would lose the derivative, and makes that an error.
    """
    if not isinstance(x, BaseArray):
        return x
    value = peek(x)
    if purpose and type(value) is Tracer:
        raise LoopwrightError(
            f"{purpose} would lose the derivative of an array.\n"
            "  Use the functions of loopwright.numpy, or take lw.stop_gradient of it first."
        )
    return known(primal(value))


def exported(x: BaseArray, purpose: str) -> Any:
    """As `concrete`, for a receiver that shares the memory."""
    share(x)
    return concrete(x, purpose)


def known(value: Any) -> Any:
    """The NumPy value of a value that has no derivative."""
    return on_host(computed(value))
