"""What pe_kernels.hf.patch gains in t5-small, with its real weights.

    python -m benchmarks.hf_t5 [--device cuda]

Prints Markdown. docs/huggingface-speed.md has the method.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks import hf_gains, hf_results, measure
from benchmarks.hf_models import TEXT, clock, speed_row
from benchmarks.results import Row

NAME = "google-t5/t5-small"
SECONDS = 10


def speeds(models: list[Any], ids: torch.Tensor) -> Iterator[Row]:
    def seconds(run: Any, calls: int = 1) -> float:
        start = clock(ids.device)
        run()
        return (clock(ids.device) - start) / calls

    def train(model: nn.Module) -> None:
        model(ids[:, :2048], labels=ids[:, :128]).loss.backward()
        model.zero_grad()

    def row(label: str, mode: str, runs: list[Any], calls: int = 1) -> Row:
        timers = [functools.partial(seconds, run, calls) for run in runs]
        return speed_row(f"t5-small{label}", mode, timers, SECONDS)

    with torch.no_grad():
        for length in (4096, 512):
            for mode, pair in hf_gains.in_each_mode([each.encoder for each in models]):
                runs = [functools.partial(each, ids[:, :length]) for each in pair]
                yield row(f"'s encoder, {length} tokens", mode, runs)
        options = {"min_new_tokens": 16, "max_new_tokens": 16}
        options["encoder_outputs"] = models[0].encoder(ids[:, :512])
        runs = [functools.partial(each.generate, **options) for each in models]
        yield row(": a decoding step", "eager", runs, 16)
    runs = [functools.partial(train, each.train()) for each in models]
    yield row(": training on 2048 and 128 tokens, with dropout", "eager", runs)


def main() -> None:
    args = hf_results.parser(__doc__).parse_args()
    device = args.device
    models = hf_gains.both(transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME), device)
    text = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    ids = text.repeat(1, 4096 // text.shape[1] + 1)[:, :4096].to(device)
    with torch.no_grad():
        models[0].encoder(ids[:, :8])  # so that the weights are resident
        runs = [functools.partial(each.encoder, ids) for each in models]
        peaks = [measure.peak_bytes(run, device) / 2**20 for run in runs]
    label = "t5-small's encoder, 4096 tokens: peak MiB beside weights"
    rows = [hf_results.counts(label, "eager", *peaks), *speeds(models, ids)]
    hf_results.publish([{"suite": "t5", "dtype": "float32"} | row for row in rows], args)


if __name__ == "__main__":
    main()
