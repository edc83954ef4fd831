"""The two public functions. Everything is probed before anything is changed."""

from torch import nn

from pe_kernels.core import checks
from pe_kernels.hf import decoders, sinusoids, swap


def patch(model: nn.Module) -> list[str]:
    """Move a model's rotary or sinusoidal positions onto the kernels, in place.

    The convention is measured from the model's own code. Weights, state-dict keys and other
    models in the process stay as they are.

    Args:
        model: A transformers model, or a module that holds some.

    Returns:
        The names of the modules that this call replaced: none if the model was patched before.

    Raises:
        ValueError: The model has no such positions, or the kernels do not reproduce them.
            The message says why, and the model is untouched.
    """
    modules = _named_modules(model)
    try:
        changes = decoders.changes(model) + sinusoids.changes(model)
        if not changes and not any(map(swap.is_patched, modules.values())):
            raise ValueError("it has no rotary text model and no sinusoid table of a known form")
        for change in changes:
            swap.check(change)
    except ValueError as error:
        raise ValueError(f"cannot patch {type(model).__name__}: {error}") from error
    for change in changes:
        swap.install(change)
    changed = {change.module for change in changes}
    return [name for name, module in modules.items() if module in changed]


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
