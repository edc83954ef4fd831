"""Opens the modules that releases up to 0.3.0 pickled: their paths, and what they lack."""

import dataclasses
from typing import Any

import torch

from pe_kernels.compat.names import alias, spec_from_json
from pe_kernels.core import backends, libraries
from pe_kernels.core.spec import changed_fields, parse
from pe_kernels.nn import bias, functional
from pe_kernels.nn.axial import Axial
from pe_kernels.nn.embedding import Embedding
from pe_kernels.nn.encoded import Encoded
from pe_kernels.nn.encoding import Encoding
from pe_kernels.nn.learned import Learned
from pe_kernels.nn.learned_rotary import LearnedRotary
from pe_kernels.nn.lookup import Lookup
from pe_kernels.nn.module import Module, SelfInitialising
from pe_kernels.nn.normalized import Normalized
from pe_kernels.nn.rotary import Rotary
from pe_kernels.nn.rotary_table import RotaryTable
from pe_kernels.nn.sinusoidal import Sinusoidal

_OLD_MODULES: dict[str, list[Any]] = {
    "backends": [backends.backend_for, backends.use_backend],
    "bias": [bias.ALiBi, bias.RelativeBias],
    "embedding": [Embedding, functional.embed],
    "encoded": [Encoded],
    "encodings.axial": [Axial],
    "encodings.learned": [Learned],
    "encodings.learned_rotary": [LearnedRotary],
    "encodings.normalized": [Normalized],
    "encodings.rotary": [Rotary],
    "encodings.rotary_table": [RotaryTable],
    "encodings.sinusoidal": [Sinusoidal],
    "functional": [functional.embed, functional.norm_rotate, functional.split_qkv],
    "libraries": [libraries.library_paths],
    "norm": [functional.norm_rotate],
}
# What later releases added.
_DEFAULTS: dict[type, dict[str, Any]] = {
    Encoding: {"_pe_seq_dim": None},
    Lookup: {"_pe_seq_dim": None, "_pe_dropout": 0.0},
    Embedding: {"max_norm": None},
    SelfInitialising: {"_was_built_empty": False},
}


def _set_state(module: Module, state: dict[str, Any]) -> None:
    for kind, defaults in _DEFAULTS.items():
        state = defaults | state if isinstance(module, kind) else state
    if isinstance(text := state.get("_text"), str) and text.startswith('{"kind"'):
        state["_spec"] = spec_from_json(state.pop("_text"))
    if isinstance(module, Axial) and "_parts" not in state:
        state["_parts"] = _parts_of(state["_spec"])
    if isinstance(module, Lookup) and "dropout" in state["_modules"]:
        state["dropout"] = state["_modules"]["dropout"]  # a subclass's own, which must hide ours
    super(Module, module).__setstate__(state)  # type: ignore[no-untyped-call]
    if type(module) in (Embedding, Encoded):  # these were stored when assigned, and never read
        for name in {"dropout", "seq_dim"} & state.keys():
            setattr(module, name, module.__dict__.pop(name))


def _parts_of(text: str) -> tuple[Encoding, ...]:
    """New modules, equal to those that an ``Axial`` was given."""
    kind = Rotary if parse(text).kind == "rotary" else Sinusoidal
    blocks = (dataclasses.replace(block, axes=None) for block in parse(text).blocks)
    return tuple(kind(**changed_fields(block)) for block in blocks)


Module.__setstate__ = _set_state  # type: ignore[method-assign,assignment]
for _module, _members in _OLD_MODULES.items():
    for _each in _members:
        alias(f"{_module}.{_each.__name__}", _each)
torch.serialization.add_safe_globals(
    [(RotaryTable, "pe_kernels.encodings.rotary_table.RotaryTable")]
)
