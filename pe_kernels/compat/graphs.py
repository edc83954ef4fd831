"""Opens the FX graphs that 0.2.0 and 0.3.0 pickled. They call functions by path and by position."""

from collections.abc import Callable
from typing import Any

from torch import fx

from pe_kernels.compat.names import alias, spec_from_json
from pe_kernels.nn import bias, methods, module, unfused
from pe_kernels.ops.add.call import add
from pe_kernels.ops.embed.call import embed
from pe_kernels.ops.rope import split, streams
from pe_kernels.ops.rope.call import Norm, rope

_PLACE = "positions offset seq_dim"
_EMBED = f"table {_PLACE} scale padding_idx encode_padding sparse dropout"
_ADD = f"table {_PLACE} scale dropout training"
_RMS = f"q k q_weight k_weight json {_PLACE} eps weight_offset across_heads"
_NORM = ("q_weight", "k_weight", "q_bias", "k_bias", "kind", "eps", "weight_offset", "across_heads")

# For each path, today's function and the names of the old one's arguments.
_CHANGED: dict[str, tuple[Callable[..., Any], str]] = {
    "leaves.embed": (embed, f"ids weight json {_EMBED}"),
    "leaves.add": (add, f"x json {_ADD}"),
    "leaves.rotate": (rope, f"q k json {_PLACE}"),
    "leaves.rotate_out": (rope, f"q k json {_PLACE} out"),
    "leaves.move": (methods.move, f"x json {_PLACE} out"),
    "leaves.norm_rotate": (rope, _RMS),
    "leaves.norm_rotate_out": (rope, f"out {_RMS}"),
    "leaves.table": (methods.table, "positions json dtype"),
    "leaves.cos_sin": (methods.cos_sin, "positions json dtype"),
    "ops.embed.op.embed": (embed, f"ids weight spec {_EMBED}"),
    "ops.add.op.add": (add, f"x spec {_ADD}"),
    "ops.rope.op.rope": (rope, f"q k spec {_PLACE} norm angles"),
    "ops.rope.out.rope_out": (rope, f"q k spec {_PLACE} out norm angles"),
    "ops.rope.streams.rope": (streams.rope_streams, f"q k spec {_PLACE} out norm angles"),
    "ops.rope.split.rope": (split.split, "qkv heads grouped spec positions offset seq norm angles"),
    "encodings.functional.move": (methods.move, f"x spec {_PLACE} out angles"),
    "encodings.functional.table": (methods.table, "positions spec dtype angles"),
    "encodings.functional.cos_sin": (methods.cos_sin, "positions spec dtype angles"),
    "unfused.encode_rows": (
        unfused.encode_rows,
        f"rows ids width encoding {_PLACE} scale unencoded_id dropout",
    ),
}
_MOVED: dict[str, list[Callable[..., Any]]] = {
    "leaves": [methods.or_own],
    "encodings.functional": [
        methods.or_own,
        methods.table_spec,
        methods.learned_spec,
        methods.copy_to_out,
    ],
    "core.modules": [module.dropout_in_mode],
    "bias": [bias.alibi_mask, bias.relative_mask],
}


def _migrated(old: dict[str, Any]) -> dict[str, Any]:
    if "json" in old:
        old["spec"] = spec_from_json(old.pop("json"))
    if not old.pop("training", True):
        old["dropout"] = 0.0
    if old.get("norm") is not None:
        old["norm"] = dict(zip(_NORM, old["norm"], strict=True))
    if "eps" in old:
        old["norm"] = {name: old.pop(name, None) for name in Norm.__annotations__} | {"kind": "rms"}
    if old.get("angles") is not None:
        named = zip(("frequencies", "cos", "sin"), old["angles"], strict=True)
        old["angles"] = {name: x for name, x in named if x is not None}
    return old


def _old_function(path: str, function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    def old(*values: Any) -> Any:
        return function(**_migrated(dict(zip(names, values, strict=False))))

    old.__module__, _, old.__name__ = f"pe_kernels.{path}".rpartition(".")
    old.__qualname__ = old.__name__
    return fx.has_side_effect(old) if "out" in names else old


for _path, (_function, _names) in _CHANGED.items():
    alias(_path, _old_function(_path, _function, _names.split()))
for _module, _functions in _MOVED.items():
    for _function in _functions:
        alias(f"{_module}.{_function.__name__}", _function)
