"""What runs in a patched attention module: its own code, with another rotation.

The code is its ``forward``, or in diffusers that of the processor to which ``forward`` hands on.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import nn

from pe_kernels.hf import rebind, swap
from pe_kernels.hf.angles import holds_tables, read_call
from pe_kernels.hf.norms import Later, Norm
from pe_kernels.hf.standins import real, warn

PROCESSOR = "processor"


class Rewrite(NamedTuple):
    """What differs in the code of one class of attention. Pickles hold it."""

    functions: tuple[str, ...] = ()  # those that rotate
    norms: tuple[str, ...] = ()  # the children whose result may go on to them
    processor: type | None = None


def code_of(stock: type[nn.Module], processor: type | None) -> tuple[Callable[..., Any], int]:
    """The function that rotates, and which of its parameters is the module."""
    return (stock.forward, 0) if processor is None else (processor.__call__, 1)


class _Processor:
    """Is called in place of a processor, and reads that one's settings."""

    def __init__(self, copy: Callable[..., Any], processor: Any) -> None:
        self._copy, self._processor = copy, processor
        # diffusers reads the signature of this attribute. A call goes by the class's.
        self.__call__ = processor.__call__  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._copy(self._processor, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._processor, name)


def rewritten(
    stock: type[nn.Module],
    processor: type | None,
    functions: Mapping[str, Callable[..., Any]],
    norms: Collection[str],
) -> tuple[Callable[..., Any], Any]:
    """A copy of ``forward``, and what makes the stand-in that it expects for a processor."""
    code, parameter = code_of(stock, processor)
    copy = rebind.rewritten(code, functions, rebind.attributes_read(code, parameter) & {*norms})
    if processor is None:
        return copy, None
    forward = rebind.rewritten(
        stock.forward, {}, rebind.attributes_read(stock.forward, 0) & {PROCESSOR}
    )
    return forward, functools.partial(_Processor, copy)


class AttentionRole(swap.Role):
    """A module that runs a copy of its code, for as long as that code is what was probed."""

    _key: ClassVar[Rewrite]
    _pe: dict[str, Norm] | None  # the norms that wait for the rotation

    @classmethod
    def _subclass(cls, stock: type[nn.Module], key: Any) -> type[nn.Module]:
        if not isinstance(key, Rewrite):  # the pickles of 0.1.0 hold the functions alone
            key = Rewrite(key)
        code, _ = code_of(stock, key.processor)
        bindings = rebind.bindings(code, key.functions)
        if key.processor is not None:
            bindings += rebind.bindings(stock.forward, ())
        members = functools.partial(_members, stock, key)
        return swap.derive(cls, stock, (cls, stock), key, bindings, code, members)

    def _is_outdated(self: Any) -> bool:
        processor = self._key.processor
        if processor is not None and (
            type(self.processor) is not processor or processor.__call__ is not self._code[0]
        ):
            return True
        return swap.Role._is_outdated(self)


def _members(stock: type[nn.Module], key: Rewrite) -> dict[str, Any]:
    code, _ = code_of(stock, key.processor)
    called = rebind.functions_called(code)
    functions = {name: _rotation(name, called[name]) for name in key.functions if name in called}
    copy, for_processor = rewritten(stock, key.processor, functions, key.norms)
    outdated = (
        f"the code or the processor of a patched {stock.__name__} has changed, so it rotates "
        "with tables as stock does; call pe_kernels.hf.patch again"
    )

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_outdated():
            warn(outdated)
            return stock.forward(self, *real(args), **real(kwargs))
        if self._pe and not holds_tables(args, kwargs):  # a norm would wait for nothing
            return stock.forward(self, *args, **kwargs)
        return copy(self, *args, **kwargs)

    members = {"forward": forward, "_code": (code,)}
    members[rebind.PREFIX + PROCESSOR] = property(lambda self: for_processor(self.processor))
    return members | {rebind.PREFIX + name: _norm(name) for name in key.norms}


def _norm(name: str) -> property:
    def get(self: Any) -> Any:
        module, norm = self._modules.get(name), self._pe.get(name)
        if norm is not None and norm.holds_for(module):
            return Later(module, norm)
        return getattr(self, name)

    return property(get)


def _rotation(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    def rotate(*args: Any, **kwargs: Any) -> Any:
        form, tensors, tables = read_call(name, args, kwargs)
        if tables:
            source = tables[0].source
            is_checked = form in source.seq_dims
            for each in tables:
                is_checked = is_checked and each.stands_for(source)
            if is_checked:
                return source.apply(form, tensors)
            warn(f"{name} got other tables or arguments than patch checked, so it runs as stock")
        return stock(*real(args), **real(kwargs))

    return rotate
