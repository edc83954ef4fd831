"""Keeps values for backward by name. Tensors go through autograd, which guards them."""

from collections.abc import Sequence
from typing import Any

Kept = dict[str, Any]


def save(ctx: Any, names: Sequence[str], *records: Kept) -> None:
    """Takes the tensors, which have these ``names``, out of ``records``."""
    ctx.save_for_backward(*[record.pop(name) for record in records for name in names])
    ctx.names, ctx.records = names, records


def load(ctx: Any) -> list[Kept]:
    """New records, with their tensors. Backward may edit them, though it may run again."""
    tensors, count, records = ctx.saved_tensors, len(ctx.names), []
    for n, record in enumerate(ctx.records):
        records.append(
            record | dict(zip(ctx.names, tensors[n * count : (n + 1) * count], strict=True))
        )
    return records
