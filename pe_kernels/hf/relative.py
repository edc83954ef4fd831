"""The patches of T5 and its relatives, which then build no table of their relative bias.

The first layer makes the bias and hands it to the others, through their blocks. So the stack
decides for all of them at each call, and only if nothing else would see the bias.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from pe_kernels.core import private, symbols
from pe_kernels.hf import fused, subclasses
from pe_kernels.hf.fusion import by_distance, origin
from pe_kernels.hf.fusion.cache import Cache
from pe_kernels.hf.fusion.norm_check import foreign_code

# With fewer tokens the bias is small, and the model's own code as fast. A GPU has faster kernels
# for the model's backward than for ours, so there it is for memory.
FEWEST_TOKENS = {"cpu": 512, "other": 2048}
# The one keyword that every stack hands down to its attentions. We tell them by an empty tuple,
# which the library takes for False.
_WEIGHTS = "output_attentions"
_GETS_NO_BIAS = re.compile(r"norm|dropout|embed|lm_head|relative_bias")  # by a child's name
_BLIND_HOOKS = ("transformers.utils.output_capturing", "torch.distributed.fsdp")


def has_bias(module: nn.Module) -> bool:
    """Whether it is an attention that makes or takes a bias by distance."""
    if not fused.is_attention(module) or any(map(fused.is_attention, module.children())):
        return False
    taken = inspect.signature(type(module).forward).parameters
    return hasattr(module, "compute_bias") or "alibi" in taken or by_distance.BIAS in taken


def why_left(attention: nn.Module) -> str | None:
    copy = by_distance.COPIES.get(subclasses.unpatched_class(attention).forward)
    return foreign_code(attention) or (copy if isinstance(copy, str) else None)


class Attention(subclasses.Patch):
    name = "relative bias"

    def fits(self, module: nn.Module) -> bool:
        return hasattr(module, "compute_bias") and why_left(module) is None

    def members(self, base: type[nn.Module]) -> dict[str, Callable[..., Any]]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get(_WEIGHTS) == ():
                copy = by_distance.COPIES.get(base.forward)
                if not isinstance(copy, str):
                    return copy(self, *args, **kwargs)
            return base.forward(self, *args, **kwargs)

        return {"forward": forward}


class Stack(subclasses.Patch):
    name = "stack with a relative bias"

    def fits(self, module: nn.Module) -> bool:
        lists = [each for each in module.children() if isinstance(each, nn.ModuleList)]
        inside = (x for each in lists for x in each.modules())
        fits = subclasses.PATCHES[Attention.name].fits
        return hasattr(module, "config_class") and any(map(fits, inside))

    def members(self, base: type[nn.Module]) -> dict[str, Callable[..., Any]]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) <= 2 and _is_long(args, kwargs):  # more might hold _WEIGHTS
                wants_weights = kwargs.get(_WEIGHTS) or self.config.output_attentions
                if not wants_weights and obstacle(self) is None:
                    kwargs[_WEIGHTS] = ()
            return base.forward(self, *args, **kwargs)

        return {"forward": forward}


def fewest_tokens(x: Tensor) -> int:
    return FEWEST_TOKENS["cpu" if x.is_cpu else "other"]


def _is_long(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")):
        if isinstance(x, Tensor) and x.dim() > 1 and not symbols.in_jit_trace():
            return not symbols.always_holds(x.shape[1] < fewest_tokens(x))
    return False


def obstacle(stack: nn.Module) -> str | None:
    """Why a call must build the whole bias."""
    if foreign := foreign_code(stack):
        return foreign
    if hasattr(stack, "relative_bias") and not stack.is_decoder:
        return "it depends on the layout of the page, and not on distance alone"  # UDOP
    for name, module in _receivers(stack, ""):
        if reason := foreign_code(module) or _watcher(module):
            return f"{name}: {reason}"
    return None


def _receivers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules inside that may be handed the bias. Someone else's code may take anything."""
    for name, child in module._modules.items():
        if child is None or _gets_no_bias(name):
            continue
        if type(child) is not nn.ModuleList:
            if _MAY_TAKE_IT.get(type(child)) is False:
                continue
            yield prefix + name, child
        if not hasattr(child, "compute_bias"):
            yield from _receivers(child, f"{prefix}{name}.")


@private.constant
def _gets_no_bias(name: str) -> bool:
    return _GETS_NO_BIAS.search(name) is not None


def _may_take_it(snapshot: origin.Snapshot, cls: type[nn.Module]) -> bool:
    origin.check(snapshot, cls)
    taken = inspect.signature(cls.forward).parameters
    return by_distance.BIAS in taken or any(x.kind is x.VAR_KEYWORD for x in taken.values())


_MAY_TAKE_IT = Cache(_may_take_it)


def _watcher(module: Any) -> str | None:
    if private.has_hooks(module, but_of=_BLIND_HOOKS) or subclasses.has_own_forward(module):
        return "it has a hook or another forward, which would see the bias"
    if not hasattr(module, "compute_bias"):
        return None
    if getattr(module, "_pe_patch", None) != Attention.name:
        return why_left(module) or "it is not patched"
    table = module._modules.get("relative_attention_bias")
    if table is None or (
        private.is_untouched(table, (nn.Embedding.forward,))
        and not (table.scale_grad_by_freq or foreign_code(table))
    ):
        return why_left(module)
    return "its relative_attention_bias is no plain nn.Embedding"
