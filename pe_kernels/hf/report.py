"""``explain``: what a call of the model would fuse now, and why not the rest."""

import collections
import itertools
import re
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from pe_kernels.core import private
from pe_kernels.hf import exact, fused, patching, relative, subclasses
from pe_kernels.hf.fusion import copies, deferred, runtime
from pe_kernels.hf.fusion.cache import CANNOT_RUN
from pe_kernels.hf.fusion.norm_check import foreign_code, norm_of

YES, NONE, UNKNOWN = "yes", "none", "not known until it is called"
INSIDE = "the rotations inside it are tried one by one"
_HEADER = ("Attention", "Modules", "Exact tables", "Fused rotation", "Fused norm")
_ROTARY = re.compile(r"rotary|rope|pos_?embed", re.IGNORECASE)
_OF_Q_OR_K = re.compile(r"(^|_)(q|k|qk|query|key)(_(?![ab]_)|$)")


class Row(NamedTuple):
    """The last three are "yes", "none" if there is no such thing, or else the reason."""

    attention: str
    modules: int
    tables: str
    rotation: str
    norm: str


class Report(str):
    """The table as text. ``rows`` has its content."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def explain(model: Any) -> Report:
    """For each class of attention: are its tables exact, and its rotation and its norm fused?

    It describes the model as it is now, and changes nothing. A module's latest eager call, if it
    has had one, decides what only a call can show.

    Args:
        model: Whatever ``patch`` takes, patched or not.
    """
    modules = patching.named_modules(model)
    verdicts = (_verdicts(name, modules) for name in modules)
    counts = collections.Counter(filter(None, verdicts))
    rows = [Row(name, count, *rest) for (name, *rest), count in counts.items()]
    cells = (cell for row in rows for cell in row[2:])
    reasons = [each for each in dict.fromkeys(cells) if each not in (YES, NONE, UNKNOWN)]
    short = {each: f"no ({n})" for n, each in enumerate(reasons, 1)} | {UNKNOWN: "not called yet"}
    table = [_HEADER, *([short.get(str(cell), str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table if rows]
    lines += [f"({n}) {each}" for n, each in enumerate(reasons, 1)]
    for name, module in modules.items():
        if (patch := subclasses.patch_of(module)) and patch.name.startswith("sinusoid"):
            lines.append(f"{name}: the kernel makes the rows past the stored ones")
    lines += dict.fromkeys(filter(None, itertools.starmap(_bias, modules.items())))
    report = Report("\n".join(lines) or "it has no attention that the patch knows")
    report.rows = rows
    return report


def _bias(name: str, module: nn.Module) -> str | None:
    """A line for each stack of T5's kind, and for each class of attention that keeps its table."""
    if subclasses.PATCHES[relative.Stack.name].fits(module):
        label, fewest = (
            name or type(module).__name__,
            relative.fewest_tokens(next(module.parameters())),
        )
        if reason := _obstacle(module) or relative.obstacle(module):
            return f"{label} builds its whole relative bias: {reason}"
        return f"{label} builds no table of its relative bias, in calls of {fewest} tokens or more"
    if relative.has_bias(module) and not subclasses.patch_of(module):
        reason = relative.why_left(module)
        return reason and f"{type(module).__name__} keeps its relative bias: {reason}"
    return None


def _verdicts(name: str, modules: dict[str, nn.Module]) -> tuple[str, str, str, str] | None:
    module = modules[name]
    label = subclasses.unpatched_class(module).__name__
    found = list(fused.copies_of(module))
    working = [each for each in found if not isinstance(each, str)]
    sites = [site for each in working for site in each.sites]
    inside = itertools.islice(module.modules(), 1, None)
    if not sites and (not fused.is_attention(module) or any(map(fused.is_attention, inside))):
        return None
    if not sites and relative.has_bias(module):
        return None
    if any(each.calls_processor for each in working):
        label += f" with {type(getattr(module, copies.PROCESSOR, None)).__name__}"
    if not sites:
        rotation = next((each for each in found if isinstance(each, str)), copies.NO_ROTATION)
        return label, _tables(name, modules), rotation, NONE
    rotation = _obstacle(module) or _rotation(module, sites)
    if fused.has_hub_kernel(module):
        rotation = "use_kernels=True has given it a kernel of the hub, which stays"
    norm = _all(_norms(module, working))
    if norm == YES and rotation != YES:
        norm = rotation
    return label, _tables(name, modules), rotation, norm


def _obstacle(module: nn.Module) -> str | None:
    if subclasses.has_own_forward(module) and subclasses.patch_of(module):
        return (
            f"only if the forward that was set on its {type(module).__name__} calls the one before"
        )
    if subclasses.has_own_forward(module):
        return f"another library has set a forward on its {type(module).__name__}"
    return None if subclasses.patch_of(module) else f"its {type(module).__name__} is not patched"


def _all(verdicts: Iterator[str]) -> str:
    found = list(verdicts)
    return next((each for each in found if each != YES), YES if found else NONE)


def _tables(name: str, modules: dict[str, nn.Module]) -> str:
    """Of the rotary modules that are nearest above it."""
    path = name.split(".")
    for depth in range(len(path), -1, -1):
        around = modules.get(".".join(path[:depth]), nn.Module())
        near = [
            child
            for key, child in around.named_children()
            if not any(child.children()) and (exact.has_frequencies(child) or _ROTARY.search(key))
        ]
        if near:
            return _all(map(_exactness, near))
    return NONE


def _exactness(module: nn.Module) -> str:
    cls = subclasses.unpatched_class(module)
    if not (exact.has_frequencies(module) and exact.takes_positions(cls)):
        return f"{cls.__name__} does not multiply position_ids by an inv_freq"
    devices = {each.device.type for each in module.buffers()} - {*exact.DEVICES_WITH_FLOAT64}
    if foreign := foreign_code(module):
        return f"{cls.__name__}: {foreign}"
    return _obstacle(module) or (
        f"exact angles need a CPU or CUDA, not {devices}" if devices else YES
    )


def _rotation(module: nn.Module, sites: list[copies.Site]) -> str:
    callees = {site.name: site.callee() for site in sites}
    names = {runtime.name_of(callee): name for name, callee in callees.items()}
    verdicts = {}
    for called, plan in vars(module).get("_pe", {}).items():
        if called in names or None in callees.values():
            name = names.get(called, sites[0].name)
            verdicts[name] = _with_inside(callees[name], plan)
    verdicts = verdicts or {site.name: _guess(site) for site in sites}
    return _all(
        YES if not isinstance(plan, str) else plan if plan == UNKNOWN else f"{name}: {plan}"
        for name, plan in verdicts.items()
    )


def _with_inside(callee: Any, plan: Any) -> Any:
    if isinstance(plan, str) and not isinstance(runtime.COPIES.get(callee, None), str):
        return f"{plan}; {INSIDE}"
    return plan


def _guess(site: copies.Site) -> Any:
    """The verdict on the first usual form of call that the function accepts."""
    callee = site.callee()
    if not isinstance(callee, (types.FunctionType, nn.Module)):
        return UNKNOWN
    code = (type(callee).forward if isinstance(callee, nn.Module) else callee).__code__
    # A function of real tables may run on a complex one, with a warning, and mean nothing.
    verdict, is_complex = UNKNOWN, "view_as_complex" in code.co_names
    for rank, table_rank, width in itertools.product((4, 3), (3, 2, 4), (8, 4)):
        x, t = (torch.empty(*[2] * (n - 1), w) for n, w in ((rank, 8), (table_rank, width)))
        z = t.to(torch.complex64)
        forms: list[Any] = [(x, x, t, t), (x, t, t), (x, (t, t)), (x, x, (t, t))]
        for args in [(x, z), (x, x, z), *forms] if is_complex else forms:
            if site.arity in (None, len(args)):
                plan = runtime.plan_for(callee, args, site.options, [])
                if not isinstance(plan, str):
                    return plan
                if not plan.startswith(CANNOT_RUN):
                    verdict = plan
    return verdict


def _norms(module: nn.Module, working: list[copies.Copy]) -> Iterator[str]:
    reaching = {name for each in working for name in each.fused_norms}
    for name in sorted({name for each in working for name in each.norms}):
        norm = getattr(module, name, None)
        if not isinstance(norm, nn.Module) or isinstance(norm, nn.Identity):
            continue
        if name not in reaching and not _OF_Q_OR_K.search(name):
            continue
        weight = next(norm.parameters(), torch.empty(8))
        verdict = norm_of(
            norm, 4, weight.shape[-1] if weight.dim() else 1, weight.dtype, None, False
        )
        if isinstance(verdict, str):
            yield f"{name}: {verdict}"
        elif private.has_watched_child(module):
            yield f"{name}: only in eager training, since a module beside it has a forward hook"
        elif name in reaching and weakref.ref(norm) not in deferred.RAN_ALONE:
            yield YES
        else:
            yield f"{name}: its result does not go straight to a rotation"
