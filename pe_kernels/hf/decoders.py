"""Finds a model's rotary text models, and what to change in them."""

import inspect

from torch import nn

from pe_kernels.hf import copies, dry_run, probe, swap
from pe_kernels.hf.refusal import probing
from pe_kernels.hf.rotary import AttentionRole, RotaryRole, RotaryState


def changes(model: nn.Module) -> list[swap.Change]:
    from transformers import PreTrainedModel

    result, callers = [], dict[type[nn.Module], set[str]]()
    for owner, rotaries in _text_models(model).items():
        trained = {}
        for name, rotary in rotaries.items():
            with probing(name):
                if rotary.state_dict():
                    raise ValueError("its frequencies are weights, which may change")
                trained[rotary] = copies.as_trained(rotary)
        with probing(f"a dry run of {type(owner).__name__} without cosine and sine tables failed"):
            trace = dry_run.trace(owner, trained)
        for name, rotary in rotaries.items():
            uses = {kind: use for kind, use in trace.uses[rotary].items() if use.calls}
            if uses:
                with probing(name):
                    found = {
                        kind: probe.convention(trained[rotary], kind, use)
                        for kind, use in uses.items()
                    }
                    (tables,) = {use.tables for use in uses.values()}
                result.append(swap.Change(name, rotary, RotaryRole, RotaryState(found, tables)))
        for cls, functions in trace.callers.items():
            if issubclass(cls, PreTrainedModel):
                raise ValueError(f"{cls.__name__} rotates outside its layers")
            callers.setdefault(cls, set()).update(functions)
    # By class, to include layers that a run on text alone does not reach.
    return result + [
        swap.Change(name, module, AttentionRole, key=tuple(sorted(callers[type(module)])))
        for name, module in model.named_modules()
        if type(module) in callers
    ]


def _text_models(model: nn.Module) -> dict[nn.Module, dict[str, nn.Module]]:
    """Rotary modules not yet patched, by the innermost model around them, if that reads tokens."""
    from transformers import PreTrainedModel

    found: dict[nn.Module, dict[str, nn.Module]] = {}
    for name, module in model.named_modules():
        held = (*module._buffers, *module._parameters)
        if swap.is_patched(module) or not any(each.endswith("inv_freq") for each in held):
            continue
        path = name.split(".")
        around = (model.get_submodule(".".join(path[:n])) for n in reversed(range(len(path))))
        owner = next((each for each in around if isinstance(each, PreTrainedModel)), None)
        if owner is not None:
            accepted = inspect.signature(type(owner).forward).parameters
            if "input_ids" in accepted or "inputs_embeds" in accepted:
                found.setdefault(owner, {})[name] = module
    return found
