"""The patch of an attention module: it runs a copy of its own code that calls the kernels."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from pe_kernels.core import symbols
from pe_kernels.hf import subclasses
from pe_kernels.hf.fusion import copies, runtime

# Up to here a compiler does better with the model's own code, which it fuses into its neighbours.
_FEW_TOKENS = 8
_ATTENTION = re.compile(r"Attention|Attn")


def _has_few_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    x = args[0] if args else kwargs.get("hidden_states")
    return isinstance(x, Tensor) and symbols.always_holds(x.numel() <= _FEW_TOKENS * x.shape[-1])


def is_attention(module: nn.Module) -> bool:
    """By the name of its class, or of one that this derives from."""
    return any(_ATTENTION.search(cls.__name__) for cls in type(module).__mro__)


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether ``use_kernels=True`` has given it a rotation, which then stays."""
    for each in module.__dict__.get("_kernel_funcs", {}).values():
        if "forward" in each.__dict__:
            return True
    return False


def copies_of(module: nn.Module) -> Iterator[copies.Copy | str]:
    """Those that a call of the module would run now, or why one is missing."""
    cls = subclasses.unpatched_class(module)
    left: list[tuple[Any, type | None]] = [(cls.forward, cls)]
    seen = []
    while left:
        if (key := left.pop()) in seen:
            continue
        seen.append(key)
        copy = runtime.COPIES.get(*key)
        yield copy
        if not isinstance(copy, str):
            left += copy.callees
            if copy.calls_processor:
                function, this = runtime.function_of(getattr(module, copies.PROCESSOR, None))
                left.append((function, None if this is None else type(this)))


class Fused(subclasses.Patch):
    """Its state is what became of its latest eager call of each rotation, for ``explain``."""

    name = "attention"

    def fits(self, module: nn.Module) -> bool:
        return any(not isinstance(each, str) and each.sites for each in copies_of(module))

    def members(self, base: type[nn.Module]) -> dict[str, Callable[..., Any]]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() and _has_few_tokens(args, kwargs):
                return base.forward(self, *args, **kwargs)
            copy = runtime.COPIES.entry(base.forward, base)[0]
            # A tool may still hold this method after unpatch.
            if isinstance(copy, str) or has_hub_kernel(self) or "_pe" not in self.__dict__:
                return base.forward(self, *args, **kwargs)
            return copy.function(self, *args, **kwargs)

        def get_state(self: Any) -> Any:
            return base.__getstate__(self) | {"_pe": {}}

        return {"forward": forward, "__getstate__": get_state}

    def enter(self, module: Any) -> None:
        module._pe = {}
