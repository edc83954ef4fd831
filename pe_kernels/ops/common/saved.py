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


def save_with_lists(ctx: Any, names: Sequence[str], lists: Sequence[str], record: Kept) -> None:
    """For one record, in which the fields ``lists`` are lists of tensors.

    It copies a tensor of inference mode, which autograd cannot keep, and torch's ops need not.
    """
    ctx.lengths = {name: len(record[name]) for name in lists}
    entries = {f"{name}[{n}]": x for name in lists for n, x in enumerate(record.pop(name))}
    record, names = record | entries, [*names, *entries]
    for name in names:
        if (x := record[name]) is not None and x.is_inference():
            record[name] = x.clone()
    save(ctx, names, record)


def load_with_lists(ctx: Any) -> Kept:
    (record,) = load(ctx)
    for name, length in ctx.lengths.items():
        record[name] = [record.pop(f"{name}[{n}]") for n in range(length)]
    return record
