"""From a dry run to the changes that it calls for, for text and vision alike."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from pe_kernels.hf import dry_run, libraries, swap
from pe_kernels.hf.attention import PROCESSOR, AttentionRole, Rewrite
from pe_kernels.hf.dry_run import Caller, Use
from pe_kernels.hf.refusal import probing

# From a rotary module and what became of its tables, to its role and state.
Probe = Callable[[nn.Module, dict[str | None, Use]], tuple[type[swap.Role], Any]]


def owners(model: nn.Module) -> dict[nn.Module, dict[str, nn.Module]]:
    """Each module that is no layer of torch, by the innermost library model around it."""
    found: dict[nn.Module, dict[str, nn.Module]] = {}
    for name, module in model.named_modules():
        path = name.split(".")
        if name and not type(module).__module__.startswith("torch."):
            around = (model.get_submodule(".".join(path[:n])) for n in reversed(range(len(path))))
            if (owner := next(filter(libraries.is_model, around), None)) is not None:
                found.setdefault(owner, {})[name] = module
    return found


def changes(
    model: nn.Module,
    owner: nn.Module,
    inputs: Callable[[], dict[str, Any]],
    readers: Mapping[nn.Module, dry_run.Reader],
    probe: Probe,
) -> list[swap.Change]:
    """For one model within ``model``. There are none if it is patched and unchanged."""
    names = {module: name for name, module in model.named_modules()}
    run = f"a dry run of {type(owner).__name__} on made-up inputs"
    with probing(f"{run} and without cosine and sine tables failed"):
        trace = dry_run.trace(owner, inputs(), readers)
    for module in trace.callers:
        if libraries.is_model(module):
            raise ValueError(f"{type(module).__name__} rotates outside its layers")
    result = _of_attention({module: names[module] for module in owner.modules()}, trace.callers)
    for rotary, by_type in trace.uses.items():
        uses = {kind: use for kind, use in by_type.items() if use.calls}
        if uses and (result or _needs_patching(rotary)):
            with probing(names[rotary]):
                change = swap.Change(names[rotary], rotary, *probe(rotary, uses))
            change.state.settings = swap.settings_of(rotary)
            if _needs_patching(rotary) or not change.state.pairs_as(vars(rotary)["_pe"]):
                result.append(change)
    return result


def _needs_patching(module: nn.Module, functions: Sequence[str] = ()) -> bool:
    if not isinstance(module, swap.Role) or module._is_outdated():
        return True
    return any(name not in module._key.functions for name in functions)


def _of_attention(
    names: dict[nn.Module, str], callers: dict[nn.Module, Caller]
) -> list[swap.Change]:
    """By class, to include layers that the run did not reach."""
    by_kind: dict[tuple[type, type | None], list[Caller]] = {}
    for module, caller in callers.items():
        by_kind.setdefault((swap.stock_class(module), caller.processor), []).append(caller)
    result = []
    for (stock, processor), alike in by_kind.items():
        functions = sorted({name for each in alike for name in each.functions})
        norms = sorted({name for each in alike for name in each.norms})
        key = Rewrite(tuple(functions), tuple(norms), processor)
        for module, name in names.items():
            is_alike = processor is None or type(getattr(module, PROCESSOR, None)) is processor
            if swap.stock_class(module) is not stock or not is_alike:
                continue
            if _needs_patching(module, functions):
                own = callers[module].norms if module in callers else {}
                result.append(swap.Change(name, module, AttentionRole, own, key))
    return result
