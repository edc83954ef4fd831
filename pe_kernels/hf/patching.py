"""The two public functions. Everything is probed before anything is changed."""

import warnings

from torch import nn

from pe_kernels.core import checks
from pe_kernels.hf import decoders, libraries, search, sinusoids, swap, vision


def patch(model: nn.Module) -> list[str]:
    """Move a model's rotary or sinusoidal positions onto the kernels, in place.

    An RMS norm of q and k moves into the same pass. Both are measured from the model's own code.
    Weights, state-dict keys and other models in the process stay as they are.

    Args:
        model: A model of transformers or diffusers, or a module that holds some.

    Returns:
        The names of the modules that this call replaced: none if the model was patched before
        and has not changed.

    Raises:
        ValueError: The model has no such positions, or the kernels do not reproduce them.
            The message says why, and the model is untouched.
    """
    modules = _named_modules(model)
    try:
        changes = _changes(model)
    except ValueError as error:
        raise ValueError(f"cannot patch {type(model).__name__}: {error}") from error
    for change in changes:
        swap.install(change)
    changed = {change.module for change in changes}
    return [name for name, module in modules.items() if module in changed]


def _changes(model: nn.Module) -> list[swap.Change]:
    libraries.check_versions(model)
    changes, refusals = [], []
    for owner, modules in search.owners(model).items():
        text = decoders.rotaries_in(owner, modules)
        rotaries = text or vision.rotaries_in(owner, modules)
        try:
            if rotaries:
                changes += _checked((decoders if text else vision).changes(model, owner, rotaries))
        except ValueError as error:
            if any(map(swap.is_patched, rotaries.values())):
                warnings.warn(f"{type(owner).__name__} is left as it was: {error}", stacklevel=3)
            elif text:
                raise
            refusals.append(error)  # a tower does not hold back its text model
    changes += _checked(sinusoids.changes(model))
    if changes or any(map(swap.is_patched, model.modules())):
        return changes
    raise next(
        iter(refusals), ValueError("it has no rotary module or sinusoid table of a known form")
    )


def _checked(changes: list[swap.Change]) -> list[swap.Change]:
    for change in changes:
        swap.check(change)
    return changes


def unpatch(model: nn.Module) -> list[str]:
    """Undo ``patch``, in place, and return the names of the modules that were restored.

    Raises:
        ValueError: Another library has since changed the class of a patched module.
    """
    patched = {name: each for name, each in _named_modules(model).items() if swap.is_patched(each)}
    for name, module in patched.items():
        if not swap.is_outermost(module):
            raise ValueError(
                f"cannot unpatch {name}: it became a {type(module).__name__} after it was patched"
            )
    for module in patched.values():
        swap.remove(module)
    return list(patched)


def _named_modules(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise checks.wrong_type("model", model, "a torch.nn.Module")
    return dict(model.named_modules())
