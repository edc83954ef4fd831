"""What pe_kernels.hf.patch does to published models: drift at far positions, and speed.

    python -m benchmarks.hf_models [--device cuda] [--only drift|speed]

Prints Markdown. docs/huggingface-speed.md and docs/numerics.md have the method.
"""

import argparse
import copy
import gc
import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from benchmarks import hf_results, measure, results
from benchmarks.results import Row
from pe_kernels import hf

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m")
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote down the "
    "weather, the ships that passed and the oil that was left. In the winter of the great storm "
    "the supply boat did not come for six weeks, and he began to"
)
DECODE_STEPS = 8
MIN_ROUNDS = 7


def load(name: str, device: torch.device, dtype: torch.dtype) -> tuple[nn.Module, nn.Module]:
    """A stock model and a patched one. They share weights, so neither has better memory."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    hf.patch(patched)
    return stock, patched


def log_probabilities(model: nn.Module, ids: Tensor, shift: int = 0) -> Tensor:
    positions = torch.arange(ids.shape[1], device=ids.device)[None] + shift
    # With a mask, transformers does not look for packed sequences in the positions.
    return model(ids, torch.ones_like(ids), positions).logits.double().log_softmax(-1)


def drift_rows(name: str, device: torch.device, ids: Tensor) -> Iterator[Row]:
    """The mean KL divergence of a token's prediction from the unpatched float32 model's at 0."""
    expected = None
    for dtype in ("float32", "bfloat16"):
        models = load(name, device, getattr(torch, dtype))
        expected = log_probabilities(models[0], ids) if expected is None else expected
        for label, model in zip(("unpatched", "patched"), models, strict=True):
            drifts = {}
            for column, shift in hf_results.SHIFTS.items():
                found = log_probabilities(model, ids, shift)
                drifts[column] = float(
                    f"{(expected.exp() * (expected - found)).sum(-1).mean():.3g}"
                )
            row = {"suite": "drift", "workload": Path(name).name, "dtype": dtype, "pass": label}
            yield row | {"drifts": drifts}


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def prefill(model: nn.Module, ids: Tensor) -> Callable[[], float]:
    """A function that gives the seconds for one pass over the prompt."""

    def run() -> float:
        start = clock(ids.device)
        model(ids, use_cache=True, logits_to_keep=1)
        return clock(ids.device) - start

    return run


def decode(model: nn.Module, ids: Tensor) -> Callable[[], float]:
    """A function that gives the seconds per token after the prompt."""
    cache = transformers.DynamicCache(config=model.config)
    # transformers renamed the argument, and the old name costs a warning on each call.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    model(ids, logits_to_keep=1, **{name: cache})

    def run() -> float:
        start = clock(ids.device)
        for step in range(DECODE_STEPS):
            model(ids[:, step % ids.shape[1], None], **{name: cache})
        seconds = clock(ids.device) - start
        cache.crop(-DECODE_STEPS)
        return seconds / DECODE_STEPS

    return run


def speed_row(workload: str, mode: str, timers: list[Callable[[], float]], seconds: float) -> Row:
    """Times an unpatched and a patched model for at least so many seconds, and MIN_ROUNDS."""
    for warm_up in timers:
        warm_up()
    turns = measure.Turns(dict(zip(("unpatched", "patched"), timers, strict=True)))
    (stock, patched), end = turns.times.values(), time.perf_counter() + seconds
    gc.collect()
    while len(stock) < MIN_ROUNDS or time.perf_counter() < end:
        turns.round()
    ratios = [a / b for a, b in zip(stock, patched, strict=True)]
    return {
        "workload": workload,
        "pass": mode,
        "microseconds": {name: results.summary(times) for name, times in turns.times.items()},
        "speed_up": [round(x, 3) for x in statistics.quantiles(ratios, n=4, method="inclusive")],
    }


def arguments() -> argparse.Namespace:
    parser = hf_results.parser(__doc__)
    dtypes = ("float32", "bfloat16", "float16")
    parser.add_argument("--dtype", choices=dtypes, default="float32", help="of the timings")
    parser.add_argument("--only", choices=("drift", "speed"))
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub names or folders")
    parser.add_argument("--prompt", type=int, default=256, help="tokens in the timed prompt")
    parser.add_argument("--seconds", type=float, default=15, help="for each row of timings")
    args = parser.parse_args()
    if args.prompt < 1:
        parser.error(f"--prompt must be at least 1, got {args.prompt}")
    return args


@torch.inference_mode()
def main() -> None:
    args = arguments()
    transformers.logging.disable_progress_bar()
    rows: list[Row] = []
    for name in args.models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = tokenizer(TEXT, return_tensors="pt").input_ids.to(args.device)
        if args.only != "speed":
            rows += drift_rows(name, args.device, ids)
        if args.only != "drift":
            models = load(name, args.device, getattr(torch, args.dtype))
            prompt = ids.repeat(1, args.prompt // ids.shape[1] + 1)[:, : args.prompt]
            phases = {f"prefill, {args.prompt} tokens": prefill, "decode, per token": decode}
            for phase, timer in phases.items():
                timers = [timer(model, prompt) for model in models]
                row = speed_row(f"{Path(name).name}: {phase}", "eager", timers, args.seconds)
                rows.append({"suite": "published", "dtype": args.dtype} | row)
    hf_results.publish(rows, args)


if __name__ == "__main__":
    main()
