"""What an op is made of."""

import functools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from pe_kernels.backends.base import KernelBackend, Launch
from pe_kernels.core import layouts
from pe_kernels.core.layouts import Layout

Call = TypeVar("Call", bound=tuple[Any, ...])
# Calls build(device, *args), or finds the tensors that an earlier such call made.
Fetch = Callable[..., tuple[Tensor, ...]]
# From a call and its outputs' layouts to the launch for every call with those sizes and strides.
Fit = Callable[[Call, list[Layout]], Launch]
# The same by one kernel, or None where the call must first be rearranged.
DirectFit = Callable[[Call, list[Layout]], Launch | None]
# From a call to its outputs. It allocates them, unless they are given.
Run = Callable[[Any, list[Tensor] | None], list[Tensor]]


@dataclass(frozen=True)
class Sharding(Generic[Call]):
    """How an op with ``positions`` and ``offsets`` serves DTensors.

    Attributes:
        data: Its other tensors, by the names that errors use. All must be DTensors if any is.
        rule: Runs a checked call, given its ``Mesh``.
    """

    data: Callable[[Call], dict[str, Tensor | None]]
    rule: Callable[[Call, Any], list[Tensor]]


@dataclass(frozen=True, kw_only=True)
class Parts(Generic[Call]):
    """Each function takes a call: the op's arguments, as a named tuple. Outputs are a list.

    Attributes:
        schema: Saved programs hold it, so it may only gain arguments with defaults. The first
            argument is a tensor with channels, and one is ``str? backend``.
        arguments: The named tuple, with the schema's names and defaults.
        unplanned: The numbers that no check and no launch geometry depends on.
        check: Raises for what is wrong with the options, with the dtypes, devices and ranks of
            the tensors, or with the first one's width. It runs once for calls that share those.
        lay_out: Raises for any other wrong size, and gives the layout of each output. With
            ``check``, it is the op's fake.
        formula: The definition, in torch's own ops. It gets its constants through a ``Fetch``.
        dtypes: Those that a backend must compute in.
        plan: Describes to a backend's kernels all calls that ``check`` cannot tell apart.
        around: Wraps the ``Run`` of all calls with the sizes and strides of this one.
        blame: The error for a kernel's status, if an input is at fault.
        save: Keeps on an autograd context what ``gradient`` needs, given a call and its outputs.
        gradient: From that context and the outputs' gradients, which may be None, to the inputs'
            gradients by name. The context also has ``wanted`` names, and the call's ``backend``.
        formula_only: The tensors whose gradient only ``formula`` has. If that is all that can
            have one, ``save`` and ``gradient`` are not needed.
        user_name: What a user calls one of the arguments.
        sharding: For calls with DTensors.
        jagged: Runs a call with jagged tensors.
        detour: Runs a call by other ops where torch would trace this one wrongly, or gives None.
    """

    schema: str
    arguments: type[Call]
    unplanned: tuple[str, ...]
    check: Callable[[Call], None]
    lay_out: Callable[[Call], list[Layout]]
    formula: Callable[[Call, Fetch], list[Tensor]]
    dtypes: Callable[[Call], list[torch.dtype]]
    plan: Callable[[Call, KernelBackend], Fit[Call]]
    around: Callable[[Call, Run], Run] = lambda call, run: run
    blame: Callable[[Call, int], Exception | None] = lambda call, status: None
    save: Callable[[Any, Call, list[Tensor]], None] = lambda ctx, call, outputs: None
    gradient: Callable[..., dict[str, Tensor]] = lambda ctx, *grads: {}
    formula_only: tuple[str, ...] = ()
    user_name: Callable[[Call, str], str] = lambda call, name: name
    sharding: Sharding[Call] | None = None
    jagged: Callable[[Call], list[Tensor]] | None = None
    detour: Callable[[Call], list[Tensor] | None] = lambda call: None

    @property
    def name(self) -> str:
        return self.schema.partition("(")[0]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Of the arguments."""
        return tuple(name for _, name in self._declared())

    @functools.cached_property
    def tensors(self) -> tuple[str, ...]:
        return tuple(name for kind, name in self._declared() if kind.startswith("Tensor"))

    def _declared(self) -> list[tuple[str, str]]:
        return re.findall(r"(?:^\w+\(|, )(\S+) (\w+)", self.schema.partition(" -> ")[0])

    def checked_layouts(self, call: Call) -> list[Layout]:
        self.check(call)
        return self.lay_out(call)

    def fake(self, call: Call) -> list[Tensor]:
        return [layouts.empty(call[0], layout) for layout in self.checked_layouts(call)]

    def in_torch(self, call: Call) -> list[Tensor]:
        """``formula``, with constants made on the spot, as a trace or a transform needs."""
        self.checked_layouts(call)
        return self.formula(call, lambda build, *args: build(*args))

    def in_jit_trace(self, call: Call) -> list[Tensor]:
        """The tracer warns of every size that is read. Only checks and channels read them here."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
            return self.in_torch(call)
