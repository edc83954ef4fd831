"""The README's table of who gains, from the saved results."""

from benchmarks import hf_results, results
from benchmarks.results import Row, mean_ratio, select

HEAD = ["Your model has", "Use", "The layer", "A whole step", "Memory"]


def _named(run: Row, suite: str, words: str, mode: str = "") -> list[Row]:
    rows = [row for row in select(run, suite, "", mode) if words in row["workload"]]
    assert rows, f"no row of {suite} has {words!r}"
    return rows


def _span(values: list[float], digits: int) -> str:
    ends = dict.fromkeys(f"{each:.{digits}f}" for each in (min(values), max(values)))
    return " to ".join(ends)


def who_gains(runs: dict[str, Row]) -> str:
    main, patch, sums = runs["cpu-huge-pages"], runs["cpu-patch"], runs["cpu-sums"]

    def attention(kind: str) -> str:
        rows = _named(runs["cpu-attention"], "attention", f"{kind}, 1 x 4096", "forward")
        return f"{mean_ratio(rows, 'built mask'):.1f}"

    def layer(op: str) -> str:
        rows = select(main, "main", op, "backward")
        eager, compiled = (mean_ratio(rows, each) for each in ("eager", "torch.compile"))
        return f"{eager:.1f}; {compiled:.1f} against compiled"

    def step(suite: str, words: str) -> str:
        return _span([row["speed_up"][1] for row in _named(patch, suite, words, "eager")], 2)

    def memory(words: str) -> str:
        return f"{hf_results.saving(_named(patch, 'counts', words, 'eager')[0]):.0%} less"

    trained = select(sums, "sums", "", "backward")
    dropping = [row for row in trained if "dropout" in row["workload"]]
    plain, dropped = (
        _span([results.ratio(row, "eager") for row in rows], 1)
        for rows in ([row for row in trained if row not in dropping], dropping)
    )
    peaks = [row["peak_megabytes"] for row in dropping]
    peak = _span([each["ours"] / each["eager"] for each in peaks], 1)
    t5 = attention("T5's bias")
    lines = [
        [
            "ALiBi or T5's bias, at 4096 tokens",
            "[`relative_attention`](docs/biases.md)",
            f"{attention('causal ALiBi')} for ALiBi, {t5} for T5",
            f"{step('t5', '4096')} for T5's encoder, forward",
            f"{memory('t5-small')} at its peak",
        ],
        [
            "A norm of q and k (Qwen3, Flux)",
            "[`norm_rotate`, `split_qkv`](docs/attention.md)",
            layer("norm_rotate"),
            f"{step('steps', '')}, training or denoising",
            f"{memory('kept for backward')} kept for backward, unless compiled",
        ],
        [
            "An input layer (BERT, GPT-2)",
            "[`embed_sum`](docs/input-layers.md)",
            f"{plain}; with dropout {dropped}",
            f"{mean_ratio(select(sums, 'sums step'), 'eager'):.2f}, training a small BERT",
            f"The layer's peak is {peak} of eager's",
        ],
        [
            "Rotary alone (Llama)",
            "[`Rotary`](docs/api.md)",
            layer("rotary"),
            f"{step('published', '')}, prefill or decoding",
            "The same",
        ],
    ]
    return results.table(HEAD, lines, len(HEAD))
