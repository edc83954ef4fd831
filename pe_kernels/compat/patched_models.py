"""Opens the patched models that releases 0.1.0 and 0.2.0 pickled.

They name classes of ``pe_kernels.hf`` that are gone. Each patched module is loaded unpatched, and
then patched as it would be today.
"""

from types import MethodType
from typing import Any

from torch import nn

from pe_kernels.compat.names import alias


class _OldState:
    """Takes whatever a class of ``pe_kernels.hf`` was pickled with."""

    def __new__(cls, *fields: object) -> "_OldState":
        return super().__new__(cls)


def _old_patched_module(role: type, base: type[nn.Module], *_: object) -> nn.Module:
    from pe_kernels.hf import patching, sinusoids, subclasses

    def set_state(module: Any, state: dict[str, Any]) -> None:
        old = state.pop("_pe")
        module.__class__ = base
        module.__setstate__(state)
        for holder in (module, *getattr(state.get("_diffusers_hook"), "_fn_refs", ())):
            for name, value in vars(holder).items():  # a hook's copy of forward
                if getattr(value, "__func__", None) is forward:
                    vars(holder)[name] = MethodType(base.forward, module)
        patch = patching.patch_for(module, None)
        if role.__name__ == "EmbeddingRole":  # which had frozen the table
            module.weight.requires_grad_(old.was_trainable)
            patch = patch if base is not nn.Embedding else subclasses.PATCHES[sinusoids.Lookup.name]
        if isinstance(patch, subclasses.Patch):
            subclasses.install(module, patch)
        if role.__name__ == "RotaryRole":
            _restore_frequencies(module, old)

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return base.forward(module, *args, **kwargs)

    members = {"__setstate__": set_state, "forward": forward}
    return object.__new__(type(base.__name__, (base,), members))


def _restore_frequencies(module: nn.Module, old: Any) -> None:
    """The patch had its own copy, and ran whatever ``inv_freq`` held, as after ``to_empty``."""
    for layer_type, convention in old.by_layer_type.items():
        rotations = vars(convention.schedule)
        rotation = rotations.get("rotation") or rotations.get("turn")
        buffer = module._buffers.get(f"{layer_type}_inv_freq", module._buffers.get("inv_freq"))
        if rotation is not None and buffer is not None and not buffer.is_meta:
            values = rotation.encoding.frequencies.tolist()
            for pick, value in zip(rotation.pairs.picks, values, strict=True):
                if pick:  # counts through inv_freq, and then through its negation
                    is_negated, index = divmod(pick - 1, len(buffer))
                    buffer[index] = -value if is_negated else value


for _file, _classes in {
    "attention": "AttentionRole Rewrite",
    "grids": "CentredImages GridRole GridState Ids PatchCentres Video",
    "norms": "Norm",
    "rotary": "AttentionRole Convention Conventions RotaryRole RotaryState",
    "schedules": "Fixed Growing Pairs Rotation Switched Turn",
    "tables": "EmbeddingRole PadRuleRole Table",
}.items():
    for _name in _classes.split():
        alias(f"hf.{_file}.{_name}", type(_name, (_OldState,), {}))
alias("hf.swap.blank", _old_patched_module)
