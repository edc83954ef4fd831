"""What pe_kernels.hf.patch does to published models: drift at far positions, and speed.

    python benchmarks/hf_models.py [--device cuda] [--only drift|speed]

Prints Markdown. docs/huggingface.md has the method.
"""

import argparse
import copy
import gc
import inspect
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import pe_kernels as pe
from pe_kernels import hf

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m")
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote down the "
    "weather, the ships that passed and the oil that was left. In the winter of the great storm "
    "the supply boat did not come for six weeks, and he began to"
)
SHIFT = 2**24
NEW_TOKENS = 32
DECODE_STEPS = 8
MIN_ROUNDS = 5


def load(name: str, device: torch.device, dtype: torch.dtype) -> tuple[nn.Module, nn.Module]:
    """A stock model and a patched one. They share weights, so neither has better memory."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    hf.patch(patched)
    return stock, patched


def drift(model: nn.Module, ids: Tensor) -> float:
    """The largest change of any log-probability when every position moves by SHIFT."""
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    # With a mask, transformers does not look for packed sequences in the positions.
    near, far = (
        model(ids, torch.ones_like(ids), positions + shift).logits.float().log_softmax(-1)
        for shift in (0, SHIFT)
    )
    return float((far - near).abs().max())


def drift_row(name: str, stock: nn.Module, patched: nn.Module, ids: Tensor) -> list[str]:
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    texts = [
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        for model in (stock, patched)
    ]
    before, after = drift(stock, ids), drift(patched, ids)
    ratio = f"{before / after:,.0f}" if after else "inf"
    same = "yes" if torch.equal(*texts) else "no"
    return [name, str(ids.shape[1]), f"{before:.3g}", f"{after:.2g}", ratio, same]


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


def take_turns(
    runs: list[Callable[[], float]], seconds: float, rounds: int = MIN_ROUNDS
) -> list[list[float]]:
    """Times of each run, round by round. The order flips, so that neither is always first."""
    for run in runs:
        run()
    times: list[list[float]] = [[] for _ in runs]
    turns, end = list(zip(runs, times, strict=True)), time.perf_counter() + seconds
    gc.collect()
    while len(times[0]) < rounds or time.perf_counter() < end:
        for run, record in turns:
            record.append(run())
        turns.reverse()
    return times


def spread(values: list[float], digits: int) -> str:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def speed_row(name: str, phase: str, stock: list[float], patched: list[float]) -> list[str]:
    milliseconds = [spread([1000 * each for each in times], 1) for times in (stock, patched)]
    speedup = spread([a / b for a, b in zip(stock, patched, strict=True)], 3)
    return [name, phase, *milliseconds, speedup, str(len(stock))]


def print_table(header: list[str], rows: list[list[str]]) -> None:
    if rows:
        print()
        for row in (header, ["---"] * len(header), *rows):
            print("|", " | ".join(row), "|")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, threads: {torch.get_num_threads()}"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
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
        models = load(name, args.device, getattr(torch, args.dtype))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = tokenizer(TEXT, return_tensors="pt").input_ids.to(args.device)
        label = Path(name).name
        if args.only != "speed":
            drifts.append(drift_row(label, *models, ids))
        if args.only != "drift":
            prompt = ids.repeat(1, args.prompt // ids.shape[1] + 1)[:, : args.prompt]
            phases = {f"prefill, {args.prompt} tokens": prefill, "decode, per token": decode}
            for phase, timer in phases.items():
                times = take_turns([timer(model, prompt) for model in models], args.seconds)
                speeds.append(speed_row(label, phase, *times))

    backend = pe.backend_for(torch.empty(0, device=args.device))
    print(
        f"{hardware(args.device)}; {args.dtype}; backend {backend}; "
        f"torch {torch.__version__}; transformers {transformers.__version__}."
    )
    header = ["Model", "Tokens", "Stock drift", "Patched drift", "Ratio", "Same greedy text"]
    print_table(header, drifts)
    print_table(["Model", "Phase", "Stock, ms", "Patched, ms", "Speed-up", "Rounds"], speeds)


if __name__ == "__main__":
    main()
