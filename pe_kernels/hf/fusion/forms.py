"""The form of a call: its constants, and its tensors' dtypes and pattern of sizes.

Calls of one form behave alike, so one check on small random tensors covers them all.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.core import symbols
from pe_kernels.hf.fusion.deferred import Deferred

# An entry for each argument: (dtype, shape), (GROUP, entries) for a tuple of them, or a constant.
Form = tuple[Any, ...]
GROUP = "group"
_LARGE = 7  # we assume that all sizes of 7 or more behave alike
_PLAIN = (Tensor, nn.Parameter)


def is_plain(x: Any) -> bool:
    """No DTensor, nor another subclass but for the exporter's own."""
    if type(x) in _PLAIN:
        return True
    return (
        symbols.is_exporting()
        and isinstance(x, Tensor)
        and not hasattr(type(x), "__tensor_flatten__")
    )


def exact_form(values: Iterable[Any], tensors: list[Any]) -> Form | None:
    """With the call's own sizes, or None if an argument is of another kind.

    Adds the call's tensors to ``tensors``.
    """
    entries: list[Any] = []
    for value in values:
        if type(value) is Tensor or isinstance(value, Deferred) or is_plain(value):
            tensors.append(value)
            entries.append((value.dtype, value.shape))
        elif value is None or type(value) in (int, bool, str):
            entries.append(symbols.constant(value))
        elif type(value) in (tuple, list) and (group := exact_form(value, tensors)) is not None:
            entries.append((GROUP, group))
        else:
            return None
    return tuple(entries)


def _mapped(form: Form, function: Callable[[Any, Any], Any], group: Callable[..., Any]) -> Form:
    def one(entry: Any) -> Any:
        if type(entry) is not tuple:
            return entry
        return group(_mapped(entry[1], function, group)) if entry[0] == GROUP else function(*entry)

    return tuple([one(entry) for entry in form])


def arguments(form: Form, make: Callable[[torch.dtype, tuple[int, ...]], Tensor]) -> Form:
    """The values of a call of this form."""
    return _mapped(form, make, tuple)


def shrink(entries: Form) -> Form:
    """Large sizes become small ones, which compare as those did. Widths stay."""
    shapes: list[Any] = []
    _mapped(entries, lambda dtype, shape: shapes.append(shape), tuple)
    sizes = [size for shape in shapes for size in shape[:-1] if not _is_kept(size, shapes)]
    large: list[Any] = []
    for size in sizes:
        if _index(size, large) is None:
            large.append(size)
    # Symbols stay in their order, in which an input comes before a table that may be shorter.
    if not any(map(symbols.varies, large)):
        large = sorted(large, reverse=True)

    def small(size: Any) -> Any:
        index = None if _is_kept(size, shapes) else _index(size, large)
        return size if index is None else _LARGE + len(large) - 1 - index

    def shrunk(dtype: torch.dtype, shape: Any) -> Any:
        return dtype, symbols.constant((*[small(size) for size in shape[:-1]], *shape[-1:]))

    return _mapped(entries, shrunk, lambda group: (GROUP, group))


def _is_kept(size: Any, shapes: list[Any]) -> bool:
    if symbols.varies(size):
        return False
    widths = [symbols.constant(shape[-1]) for shape in shapes if len(shape)]
    counts_heads = len(shapes[0]) == 3 and len(shapes[-1]) == 4 and size == shapes[-1][1]
    # The pairs of a table of matrices, or the heads that a wide input is to be split into.
    return bool(size < _LARGE or 2 * size * (widths[-1] if counts_heads else 1) == widths[0])


def _index(size: Any, known: list[Any]) -> int | None:
    for n, each in enumerate(known):
        if symbols.always_holds(size == each):
            return n
    # A block that is compiled alone has one symbol for its input's length and one for its table's.
    if symbols.varies(size) and not symbols.is_exporting():
        for n, each in enumerate(known):
            if symbols.varies(each) and symbols.holds(size == each):
                return n
    return None
