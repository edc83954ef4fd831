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

from benchmarks import measure, results
from pe_kernels import hf

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m")
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote down the "
    "weather, the ships that passed and the oil that was left. In the winter of the great storm "
    "the supply boat did not come for six weeks, and he began to"
)
SHIFTS = {"8k": 2**13, "128k": 2**17, "1M": 2**20, "16M": 2**24}
DECODE_STEPS = 8
MIN_ROUNDS = 5
SPEEDS = ["Unpatched, ms", "Patched, ms", "Speed-up"]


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


def drift_rows(name: str, device: torch.device, ids: Tensor) -> Iterator[list[str]]:
    """The mean KL divergence of a token's prediction from the unpatched float32 model's at 0."""
    expected = None
    for dtype in ("float32", "bfloat16"):
        models = load(name, device, getattr(torch, dtype))
        expected = log_probabilities(models[0], ids) if expected is None else expected
        for label, model in zip(("unpatched", "patched"), models, strict=True):
            found = [log_probabilities(model, ids, shift) for shift in (0, *SHIFTS.values())]
            drifts = [(expected.exp() * (expected - x)).sum(-1).mean() for x in found]
            yield [Path(name).name, dtype, label, *(f"{x:.1e}" for x in drifts)]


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


def speed_row(
    labels: list[str], timers: list[Callable[[], float]], seconds: float, rounds: int = MIN_ROUNDS
) -> list[str]:
    """Times an unpatched and a patched model for at least so many seconds and rounds."""
    for warm_up in timers:
        warm_up()
    turns = measure.Turns(dict(zip(("unpatched", "patched"), timers, strict=True)))
    (stock, patched), end = turns.times.values(), time.perf_counter() + seconds
    gc.collect()
    while len(stock) < rounds or time.perf_counter() < end:
        turns.round()
    milliseconds = [f"{1000 * statistics.median(times):.1f}" for times in (stock, patched)]
    ratios = [a / b for a, b in zip(stock, patched, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return [*labels, *milliseconds, f"{median:.2f} ({low:.2f} to {high:.2f})"]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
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
    drifts, speeds = [], []
    for name in args.models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = tokenizer(TEXT, return_tensors="pt").input_ids.to(args.device)
        if args.only != "speed":
            drifts += drift_rows(name, args.device, ids)
        if args.only != "drift":
            models = load(name, args.device, getattr(torch, args.dtype))
            prompt = ids.repeat(1, args.prompt // ids.shape[1] + 1)[:, : args.prompt]
            phases = {f"prefill, {args.prompt} tokens": prefill, "decode, per token": decode}
            for phase, timer in phases.items():
                timers = [timer(model, prompt) for model in models]
                speeds.append(speed_row([Path(name).name, phase], timers, args.seconds))

    print(f"{results.machine(args.device)}; transformers {transformers.__version__}")
    if drifts:
        print("", results.table(["Model", "dtype", "Code", "0", *SHIFTS], drifts, 3), sep="\n")
    if speeds:
        print("", results.table(["Model", "Phase", *SPEEDS], speeds, 2), sep="\n")


if __name__ == "__main__":
    main()
