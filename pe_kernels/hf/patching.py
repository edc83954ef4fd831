"""``patch`` and ``unpatch``."""

import sys
from typing import Any

from torch import nn

from pe_kernels.core import checks
from pe_kernels.hf import exact, fused, relative, sinusoids, subclasses
from pe_kernels.hf.fusion import copies
from pe_kernels.hf.fusion.norm_check import foreign_code

_IN_ORDER = (
    exact.Exact,
    fused.Fused,
    sinusoids.Lookup,
    sinusoids.PadRule,
    relative.Attention,
    relative.Stack,
)
_NOTHING = "it has no rotation function, relative bias or sinusoid table of a known form"


def patch(model: Any) -> list[str]:
    """Move a model's rotation, sinusoids or relative bias onto pe_kernels, in place.

    The model keeps making its own tables. Its rotation, and a norm of q and k before it, take one
    pass. T5 and its relatives build no table of their bias. Weights, state-dict keys and other
    models in the process stay as they are. Only code of transformers, diffusers or torch is
    replaced. The rest is left, and ``explain`` says why.

    Args:
        model: A model of transformers or diffusers, a module that holds some, or a pipeline.

    Returns:
        The names of the modules that this call changed: none if all were patched before.

    Raises:
        ValueError: Nothing in the model can be patched. The message says why.
    """
    modules = named_modules(model)
    found = {
        name: patch_for(module, modules.get(_parent(name))) for name, module in modules.items()
    }
    patches = {name: each for name, each in found.items() if isinstance(each, subclasses.Patch)}
    if not patches and not any(map(subclasses.patch_of, modules.values())):
        reasons = (f"{name}: {each}" for name, each in found.items() if each)
        reason = next(reasons, _NOTHING)
        raise ValueError(f"cannot patch {type(model).__name__}: {reason}")
    for name, each in patches.items():
        subclasses.install(modules[name], each)
    return list(patches)


def patch_for(module: nn.Module, parent: nn.Module | None) -> subclasses.Patch | str | None:
    """The one that it lacks, or what stands in the way of that."""
    if subclasses.patch_of(module):
        return None
    fitting = (each for each in _IN_ORDER if subclasses.PATCHES[each.name].fits(module))
    kind = next(fitting, None)
    if type(parent).__name__ == "WhisperEncoder" and type(module) is nn.Embedding:
        kind = sinusoids.Lookup
    if kind is None and relative.has_bias(module):
        return relative.why_left(module)
    if kind is None:
        reasons = (x for x in fused.copies_of(module) if isinstance(x, str))
        is_attention = fused.is_attention(module)
        return next((x for x in reasons if is_attention and x != copies.NO_ROTATION), None)
    if subclasses.has_own_forward(module):
        return "another library has set a forward on it"
    return (kind is not fused.Fused and foreign_code(module)) or subclasses.PATCHES[kind.name]


def unpatch(model: Any) -> list[str]:
    """Undo ``patch``, in place, and return the names of the modules that were restored.

    Raises:
        ValueError: Another library has since changed the class of a patched module.
    """
    patched = {name: x for name, x in named_modules(model).items() if subclasses.patch_of(x)}
    for name, module in patched.items():
        if not subclasses.is_outermost(module):
            raise ValueError(
                f"cannot unpatch {name}: it became a {type(module).__name__} after it was patched"
            )
    for module in patched.values():
        subclasses.remove(module)
    return list(patched)


def named_modules(model: Any) -> dict[str, nn.Module]:
    """Those of a pipeline are named after its components."""
    if isinstance(model, nn.Module):
        return dict(model.named_modules())
    components = getattr(model, "components", None) if "diffusers" in sys.modules else None
    if not isinstance(components, dict):
        raise checks.wrong_type("model", model, "a torch.nn.Module or a pipeline of diffusers")
    seen: set[nn.Module] = set()
    return {
        name: module
        for prefix, part in components.items()
        if isinstance(part, nn.Module)
        for name, module in part.named_modules(seen, prefix)
    }


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
