"""Patches a tiny random instance of each model of transformers and diffusers that rotates.

    python -m benchmarks.hf_sweep [NAME...]

Fails if one crashes, differs in an output or a gradient, or is described wrongly by ``explain``.
With no name, it writes docs/huggingface-models.md.
"""

import argparse
import collections
import contextlib
import copy
import multiprocessing
import resource
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.watch import Ops
from pe_kernels import hf
from pe_kernels.hf import report
from tests.support import tiny_diffusers, tiny_t5, tiny_transformers

PAGE = Path(__file__).parents[1] / "docs" / "huggingface-models.md"
SECONDS, BYTES = 120, 12 << 30
TOLERANCE = 1e-3  # of a tensor's largest entry; a wrong angle gives 3e-3 or more
FAR = 2**24
BOTH, ROTATION, NOTHING = "Rotation and norm", "Rotation", "Nothing"
BIAS, NOT_BUILT, FAILED = "Relative bias", "Not built", "FAILED"
Inputs = dict[str, Any]


class Outcome(NamedTuple):
    fused: str
    reasons: tuple[str, ...] = ()
    drifts: bool = False


def groups() -> dict[str, list[str]]:
    return {
        "Causal language models of transformers": tiny_transformers.causal_families(),
        "Other models of transformers": tiny_transformers.other_classes(),
        "T5 and its relatives": list(tiny_t5.FAMILIES),
        "Models of diffusers": [*tiny_diffusers.BUILDERS, *tiny_diffusers.LEFT_OUT],
    }


def build(name: str) -> tuple[nn.Module, Inputs]:
    """Weights that start at zero or one would hide a fault."""
    if name in tiny_diffusers.LEFT_OUT:
        raise ValueError(tiny_diffusers.LEFT_OUT[name])
    if name in tiny_t5.FAMILIES:
        return tiny_t5.model(name), tiny_t5.inputs(name, 600, 520)
    torch.manual_seed(0)
    builder = tiny_diffusers.BUILDERS.get(name)
    model, inputs = builder() if builder else tiny_transformers.build(name)
    for key, weight in model.named_parameters():
        if weight.is_floating_point() and ("norm" in key or not weight.any()):
            weight.data.add_((torch.rand_like(weight) - 0.5) * (1 if "norm" in key else 0.2))
    return model.eval(), inputs


def outputs(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    torch.manual_seed(0)
    found = tree_leaves(model(**inputs))
    found = [x for x in found if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
    if (
        hasattr(model, "lm_head")
        and "attention_mask" in inputs
        and "decoder_input_ids" not in inputs
        and "input_ids" in inputs
    ):
        found[0] = found[0][inputs["attention_mask"].bool()]  # padding attends to nothing
    return [x.nan_to_num(0, 0, 0) for x in found]


def gradients(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """As one vector, since some are zero but for rounding."""
    loss = sum((x * torch.randn_like(x)).mean() for x in outputs(model, inputs))
    weights = [each for each in model.parameters() if each.requires_grad]
    found = torch.autograd.grad(loss, weights, materialize_grads=True)
    return [torch.cat([each.flatten() for each in found]).nan_to_num(0, 0, 0)]


@torch.no_grad()
def decoded(model: Any, inputs: Inputs) -> list[Tensor]:
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return list(model.generate(**inputs, **options).logits)


@torch.no_grad()
def in_bfloat16(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Rounding hides the values, so this shows only that it runs, and in which dtypes."""
    inputs = tree_map_only(Tensor, lambda x: x.bfloat16() if x.is_floating_point() else x, inputs)
    return [torch.ones_like(x) for x in outputs(copy.deepcopy(model).bfloat16(), inputs)]


def error(actual: list[Tensor], expected: list[Tensor]) -> float:
    pairs = list(zip(actual, expected, strict=True))
    assert all((x.dtype, x.shape) == (y.dtype, y.shape) for x, y in pairs), "another dtype or shape"
    return max(float((x - y).abs().max() / y.abs().max().clamp(min=1e-20)) for x, y in pairs)


@torch.no_grad()
def drifts(model: nn.Module, inputs: Inputs) -> bool:
    at = torch.arange(inputs["input_ids"].shape[1]).expand(inputs["input_ids"].shape)
    with contextlib.suppress(IndexError, RuntimeError):  # it has a maximum length
        near, far = (outputs(model, inputs | {"position_ids": at + each}) for each in (0, FAR))
        return error(far, near) > TOLERANCE
    return True


def examine(name: str) -> Outcome:
    try:
        stock, inputs = build(name)
    except ValueError as reason:
        return Outcome(NOT_BUILT, (str(reason),))
    is_causal = name in tiny_transformers.causal_families()
    model, _ = build(name)
    with contextlib.suppress(ValueError):
        hf.patch(model)
    decodes = is_causal or name in tiny_t5.FAMILIES
    for run in (torch.no_grad()(outputs), gradients, in_bfloat16, *[decoded] * decodes):
        try:
            expected = run(stock, inputs)
        except Exception:  # the unpatched model cannot do this either
            continue
        found = error(run(model, inputs), expected)
        assert found <= TOLERANCE, f"{run.__name__} differ by {found:.1e}"
    does_drift = is_causal and drifts(copy.deepcopy(model), inputs)
    with Ops() as ops, torch.no_grad():
        outputs(model, inputs)
    fused = BOTH if "normed rope" in ops.names else ROTATION if "rope" in ops.names else NOTHING
    if name in tiny_t5.FAMILIES:
        assert "attention" in ops.names and "builds no table" in hf.explain(model)
        lines = hf.explain(model).splitlines()
        return Outcome(BIAS, tuple(each for each in lines if "builds no table" not in each))
    rows = [row for row in hf.explain(model).rows if row.rotation != report.copies.NO_ROTATION]
    reasons = {cell for row in rows for cell in (row.rotation, row.norm)} - {report.NONE}
    if fused != BOTH:
        claims = {row.norm if fused == ROTATION else row.rotation for row in rows}
        assert report.YES not in claims, f"explain says more than {fused}:\n{hf.explain(model)}"
    admits = any(each == report.YES or report.INSIDE in each for each in reasons)
    assert fused == NOTHING or admits, f"explain says less:\n{hf.explain(model)}"
    hf.unpatch(model)
    with torch.no_grad():
        assert error(outputs(model, inputs), outputs(stock, inputs)) == 0, "unpatch is not exact"
    reasons = reasons - {report.YES, report.UNKNOWN} if rows else {report.copies.NO_ROTATION}
    return Outcome(fused, tuple(sorted(reasons)), does_drift)


def in_child(name: str, parent: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    try:
        parent.send(examine(name))
    except Exception:
        parent.send(Outcome(FAILED, (traceback.format_exc(-3),)))


def outcome(name: str) -> Outcome:
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=in_child, args=(name, writer))
    process.start()
    process.join(SECONDS)
    process.kill()
    result = reader.recv() if reader.poll() else Outcome(FAILED, ("it crashed or hung",))
    words = (f"{name:50}", result.fused, *result.reasons, "drifts" * result.drifts)
    print(" ".join(words) + "\n", end="", flush=True)  # at once, since threads share the terminal
    return result


def section(title: str, found: dict[str, Outcome]) -> Iterator[str]:
    counts = collections.Counter(each.fused for each in found.values())
    yield f"\n## {title}\n\n| Fused | Count | Models |\n| --- | ---: | --- |"
    for kind in filter(counts.get, (BOTH, ROTATION, BIAS, NOTHING, NOT_BUILT)):
        names = [name for name, each in found.items() if each.fused == kind]
        yield f"| {kind} | {counts[kind]} | {'; '.join(names)} |"
    reasons = collections.defaultdict(list)
    for name, each in found.items():
        for reason in each.reasons if each.fused != NOT_BUILT else ():
            reasons[reason].append(name)
        if each.drifts:
            reasons["its output changes when all positions move by 2^24"].append(name)
    yield "\n| What holds back some or all layers | Models |\n| --- | --- |"
    yield from (f"| {reason} | {'; '.join(names)} |" for reason, names in sorted(reasons.items()))


def page(found: dict[str, Outcome]) -> str:
    versions = f"transformers {transformers.__version__} and diffusers {diffusers.__version__}"
    head = (
        f"`python -m benchmarks.hf_sweep` writes this page, from {versions}. It patches a tiny "
        "random instance of each model that rotates or is of T5's kind, on a CPU. Outputs, "
        "gradients and decoding "
        f"match the unpatched model's to {TOLERANCE:.0e} of their largest entry, in float32. A "
        "model counts as fused if any of its layers is. [`hf.explain`](huggingface.md) describes "
        'your own. "Not built" means that no tiny form of it runs on a CPU, even unpatched.'
    )
    lines = ["# What hf.patch fuses in each model\n", textwrap.fill(head, 100)]
    for title, names in groups().items():
        lines += section(title, {name: found[name] for name in names})
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="as on the page; by default all")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    known = [name for names in groups().values() for name in names]
    if unknown := sorted(set(args.names) - set(known)):
        parser.error(f"names must be among those in {PAGE.name}, got {unknown}")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    diffusers.logging.set_verbosity(diffusers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    for name in ("llama", "FluxTransformer2DModel"):  # imports what all need, before the forks
        examine(name)
    with ThreadPoolExecutor(args.jobs) as threads:
        names = args.names or known
        found = dict(zip(names, threads.map(outcome, names), strict=True))
    failed = [name for name, each in found.items() if each.fused == FAILED]
    print(dict(collections.Counter(each.fused for each in found.values())), *failed)
    if not args.names and not failed:
        PAGE.write_text(page(found))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
