"""Turns benchmarks/results into the tables and charts in docs/: make report"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import gpu_record, headline, hf_results, results
from benchmarks.results import Row, mean_ratio, ours, ratio, select, table

DOCS = Path(__file__).parent.parent / "docs"
RUNS = {
    "cpu": "CPU",
    "cpu-huge-pages": "CPU, huge pages for all",
    "cpu-small-calls": "CPU, small calls",
    "cpu-angles": "CPU, own angles",
    "cpu-projections": "CPU, from projections",
    "cpu-attention": "CPU, attention",
    "cpu-sums": "CPU, input layers",
    "cpu-patch": "CPU, patched models",
    "gpu": "GPU",
    "mock-host": "Host time on a mock",
}
OPS = ("embed", "dropout embed", "rotary", "norm_rotate")
GROUPS = [(op, direction) for op in OPS for direction in ("forward", "backward")]
PASSES = {"forward": "forward", "backward": "with backward"}

IN_A_GRAPH = ["triton", "triton, compiled", "cuda", "cuda, compiled"]

TABLES_HEAD = """# Benchmark tables

`make report` writes this page from the saved results. [Benchmarks](benchmarks.md) has the method.

`embed` is batch x length x width, of a vocabulary; `add` is the same on an existing tensor.
`rotary` and `norm_rotate` are batch x (q heads + k heads) x length x width.
A baseline's column is its time over ours, and ± is half the range between our quartiles.
The main shapes are those also measured with backward.
"""


def having(runs: dict[str, Row], suite: str) -> dict[str, Row]:
    return {name: run for name, run in runs.items() if select(run, suite)}


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.{2 if value < 3 else 1 if value < 100 else 0}f}"


def duration(microseconds: float) -> str:
    return f"{microseconds:.3g} µs" if microseconds < 999.5 else f"{microseconds / 1000:.4g} ms"


def machines(runs: dict[str, Row]) -> str:
    def line(name: str, machine: Row) -> list[str]:
        versions = ", ".join(" ".join(each) for each in machine["versions"].items())
        return [RUNS[name], machine["hardware"], versions]

    lines = [line(name, run["machine"]) for name, run in runs.items()]
    return table(["Run", "Hardware", "Versions"], lines, 3)


def summary(runs: dict[str, Row]) -> str:
    lines = []
    for name, run in runs.items():
        large = {f"{op}, {PASSES[way]}": select(run, "main", op, way) for op, way in GROUPS}
        one_token = {f"{op}, one token": select(run, "token", op) for op in OPS}
        for label, rows in (large | one_token).items():
            ratios = [number(mean_ratio(rows, x)) for x in ("eager", "torch.compile", "clone")]
            lines += [[RUNS[name], label, *ratios]] if rows else []
    return table(["Run", "Work", "Over eager", "Over torch.compile", "Over a copy"], lines, 2)


def norm_rivals(runs: dict[str, Row]) -> str:
    rivals, lines = ["eager", "torch.compile", "rms_norm + ours", "rotation alone"], []
    for name, run in runs.items():
        for way in PASSES:
            if rows := select(run, "main", "norm_rotate", way):
                ratios = [number(mean_ratio(rows, each)) for each in rivals]
                lines.append([RUNS[name], PASSES[way], *ratios])
    return table(["Run", "Pass", *rivals], lines, 2)


def without_allocating(runs: dict[str, Row]) -> str:
    rivals, lines = ["in place", "copy_", "ONNX Runtime", "Liger", "FlashInfer in place"], []
    for name in ("cpu-huge-pages", "cpu-small-calls", "gpu"):
        for row in runs[name]["rows"] if name in runs else []:
            if "out=" in (times := row["microseconds"]):
                own, label = times["out="][1], [RUNS[name], row["workload"], row["dtype"]]
                ratios = [
                    number(times[each][1] / own if each in times else None) for each in rivals
                ]
                lines.append([*label, duration(own), *ratios])
    return table(["Run", "Shape", "dtype", "out=", *rivals], lines, 3)


def accumulation(runs: dict[str, Row]) -> str:
    lines = []
    for name, run in runs.items():
        for row in select(run, "accumulation"):
            ratios = [number(ratio(row, each)) for each in ("dense", "eager")]
            lines.append(
                [RUNS[name], row["workload"], row["dtype"], duration(ours(row)[1]), *ratios]
            )
    return table(["Run", "Shape", "dtype", "ours, sparse", "ours, dense", "eager"], lines, 3)


def beside(runs: dict[str, Row], suite: str) -> str:
    """Every row of a suite, with all of its rivals."""
    rows = [(name, row) for name, run in runs.items() for row in select(run, suite)]
    rivals = list(dict.fromkeys(each for _, row in rows for each in list(row["microseconds"])[1:]))
    lines = [
        [RUNS[name], row["workload"], row["dtype"], duration(ours(row)[1])]
        + [number(ratio(row, each)) for each in rivals]
        for name, row in rows
    ]
    return table(["Run", "Shape", "dtype", "ours", *rivals], lines, 3)


def small_calls(runs: dict[str, Row]) -> str:
    lines = []
    for name, run in runs.items():
        for row in select(run, "small"):
            _, rival = row["microseconds"]
            times = [duration(ours(row)[1]), rival, number(ratio(row, rival))]
            lines.append([RUNS[name], row["workload"], *times])
    return table(["Run", "Work", "Ours", "Rival", "Its time over ours"], lines, 2)


def new_lengths(runs: dict[str, Row]) -> str:
    lines = []
    for name, run in runs.items():
        for row in select(run, "new length"):
            new, repeated = (row["microseconds"][each][1] for each in ("new", "repeated"))
            times = [duration(new), duration(repeated), number(new / repeated)]
            lines.append([RUNS[name], row["workload"], *times])
    return table(["Run", "Call", "New length", "Repeated", "Ratio"], lines, 2)


def host_time(runs: dict[str, Row], suite: str, columns: list[str]) -> str:
    lines = []
    for run in runs.values():
        for row in select(run, suite):
            times = row["microseconds"]
            medians = [number(times[each][1] if each in times else None) for each in columns]
            lines.append([row["workload"], PASSES[row["pass"]], *medians])
    return table(["Call", "Pass", *columns], lines, 2)


def details(run: Row) -> str:
    rows = [row for row in run["rows"] if row["suite"] in ("main", "variants", "token", "length")]
    names = list(dict.fromkeys(name for row in rows for name in list(row["microseconds"])[1:]))
    names = [name for name in names if name not in ("out=", "in place", "copy_")]
    lines = []
    for row in rows:
        low, median, high = ours(row)
        time = f"{duration(median)} ±{(high - low) / median / 2:.0%}"
        label = [row["workload"], row["dtype"], PASSES[row["pass"]], time]
        lines.append(label + [number(ratio(row, name)) for name in names])
    backend = next(iter(rows[0]["microseconds"]))
    return table(["Shape", "dtype", "Pass", f"ours ({backend})", *names], lines, 3)


def memory(runs: dict[str, Row]) -> str:
    lines = []
    for name in ("cpu", "cpu-sums", "gpu"):
        for row in runs[name]["rows"] if name in runs else []:
            is_shown = re.search(r"1x32768|8192x128$|^32x512x768,", row["workload"])
            if is_shown and row["dtype"] == "bfloat16" and (peaks := row.get("peak_megabytes")):
                sizes = [next(iter(peaks.values())), peaks["eager"], peaks["torch.compile"]]
                label = [RUNS[name], row["workload"], PASSES[row["pass"]]]
                lines.append(label + [f"{size:.0f}" for size in sizes])
    return table(["Run", "Shape, bfloat16", "Pass", "ours", "eager", "torch.compile"], lines, 3)


def training_step(runs: dict[str, Row]) -> str:
    lines = []
    for name, run in runs.items():
        for row in select(run, "step"):
            times = {key: value[1] for key, value in row["microseconds"].items()}
            shares = [times[f"{who} positions"] / times[f"{who} step"] for who in ("eager", "our")]
            steps = [duration(times[f"{who} step"]) for who in ("eager", "our")]
            model = f"{row['workload']}, {row['dtype']}"
            lines.append([RUNS[name], model, *(f"{share:.1%}" for share in shares), *steps])
    return table(
        ["Run", "Model", "Share, eager", "Share, ours", "Step, eager", "Step, ours"], lines, 2
    )


def speed_chart(runs: dict[str, Row]) -> Figure:
    """The fair comparison leads. Dropout is left out: its gain is that of torch's slow CPU mask."""
    runs = dict(sorted(runs.items(), key=lambda each: each[0] != "cpu-huge-pages"))
    groups = [group for group in GROUPS if "dropout" not in group[0]]
    figure = Figure(figsize=(3.4 * len(runs) + 0.8, 4.2), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for axes, (name, run) in zip(panels, runs.items(), strict=True):
        for shift, rival in ((-0.2, "eager"), (0.2, "torch.compile")):
            values = [
                mean_ratio(select(run, "main", *group), rival) or math.nan for group in groups
            ]
            bars = axes.barh([n + shift for n in range(len(groups))], values, 0.38, label=rival)
            axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=f"{RUNS[name]}\n{run['machine']['hardware']}", xlabel="times as fast")
        axes.title.set_fontsize(10)
        axes.margins(x=0.14)
    panels[0].set_yticks(range(len(groups)), [f"{op},\n{PASSES[way]}" for op, way in groups])
    panels[0].invert_yaxis()
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(
        handles, [f"against {each}" for each in labels], loc="outside lower center", ncols=2
    )
    return figure


def length_chart(runs: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(3.4 * len(runs) + 0.8, 3), layout="constrained")
    panels = figure.subplots(1, len(runs), squeeze=False)[0]
    for axes, (name, run) in zip(panels, runs.items(), strict=True):
        rows = select(run, "length")
        lengths = [int(row["workload"].split("x")[1]) for row in rows]
        for rival in ("eager", "clone", None):
            times = [(row["microseconds"][rival] if rival else ours(row))[1] / 1000 for row in rows]
            axes.loglog(lengths, times, marker="o", markersize=3, label=rival or "ours")
        axes.set(title=RUNS[name], xlabel="tokens", ylabel="ms")
    panels[0].legend()
    return figure


def tables_page(runs: dict[str, Row]) -> str:
    sections = {
        "Machines": machines(runs),
        "Share of a training step": "The examples' Transformer, with AdamW. The share is the time "
        "of the embedding and of every layer's\nrotation, forward and backward, over that of the "
        f"whole step.\n\n{training_step(runs)}",
        "norm_rotate beside its parts": "Geometric means over the main shapes. `rms_norm + ours` "
        "is `F.rms_norm` and then our rotation.\n`rotation alone` does no norm, and is the limit."
        f"\n\n{norm_rivals(runs)}",
        "Rotating without allocating": "Each column is a time over that of `out=` into other "
        f"tensors.\n\n{without_allocating(runs)}",
        "RotaryTable and LearnedRotary": "Forward and backward, on a CPU with huge pages for all. "
        "A table has an entry for each channel, in the\ninput's dtype. "
        "Learned frequencies have the shape "
        "shown, and get their gradient. `Rotary` is our call\nwith fixed frequencies."
        f"\n\n{beside(runs, 'angles')}",
        "From projections to attention": "Forward and backward, on a CPU with huge pages for all. "
        "Shapes are batch x the streams'\nlengths x heads x width. LayerNorm has biases. "
        "`on slices` is `norm_rotate` on each stream's q and k,\nwith `cat` for the rest. "
        f"`RMSNorm` is our call with that norm and no biases.\n\n{beside(runs, 'projections')}",
        "embed_sum": "Three tables and a LayerNorm, on a CPU with huge pages for all. Shapes are "
        "batch x length x width,\nwith 30,522 words. ONNX Runtime runs its "
        f"`EmbedLayerNormalization`.\n\n{beside(runs, 'sums')}\n\n"
        "A whole training step, where torch's encoder layers and AdamW follow:"
        f"\n\n{beside(runs, 'sums step')}",
        "relative_attention": "8 heads of 64, on a CPU with huge pages for all. The masks are from "
        "our modules, for torch's\nattention. A cached one gives T5's bias no gradient. "
        f"FlexAttention is compiled.\n\n{beside(runs, 'attention')}",
        "Gradient accumulation": "Forward and backward, into a dense `.grad` that is already there."
        f"\n\n{accumulation(runs)}",
        "Small calls": "Wall time on one thread, beside the plain formula with a cached table."
        f"\n\n{small_calls(runs)}",
        "Host time on a mock, in µs": "What one call costs the host, on [a mock of CUDA]"
        "(backends.md#the-mock-of-cuda) where no kernel runs.\nThese are no GPU results. Liger's "
        "`norm_rotate` is its RMSNorm twice and its rotation."
        f"\n\n{host_time(runs, 'host', ['triton', 'cuda', 'eager', 'Liger'])}\n\n"
        "Per call, where one function makes 32 calls and one backward pass serves them all:"
        f"\n\n{host_time(runs, 'host graph', IN_A_GRAPH)}",
        "A length not seen before": "Wall time per call, on tensors so small that the kernel takes "
        f"almost none of it.\n\n{new_lengths(runs)}",
        "Peak memory, in MB": memory(runs),
        "Time against length": "`embed` of one sequence in bfloat16, at the widths in the tables "
        "below.\n\n![Time against length](images/length.png)",
        **{
            f"Every shape: {RUNS[name]}": details(run)
            for name, run in runs.items()
            if select(run, "main") or select(run, "token")
        },
    }
    return TABLES_HEAD + "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())


def marked_parts(runs: dict[str, Row]) -> Iterator[tuple[Path, str, str]]:
    """Each table in a page that is otherwise prose: the page, its marker and its text."""
    yield DOCS.parent / "README.md", "who_gains", headline.who_gains(runs)
    yield DOCS / "benchmarks.md", "summary", summary(runs)
    yield DOCS / "backends.md", "gpu_runs", gpu_record.table()
    for suite, text in hf_results.tables(runs["cpu-patch"]["rows"]).items():
        yield DOCS / ("numerics.md" if suite == "drift" else "huggingface-speed.md"), suite, text


def filled(page: Path, name: str, part: str) -> str:
    head, rest = page.read_text(encoding="utf-8").split(f"<!-- {name} -->")
    return f"{head}<!-- {name} -->\n\n{part}\n\n{rest[rest.index('<!-- end -->') :]}"


def saved_runs() -> dict[str, Row]:
    paths = {name: results.DIRECTORY / f"{name}.json" for name in RUNS}
    return {name: results.load(path) for name, path in paths.items() if path.exists()}


def main() -> None:
    runs = saved_runs()
    (DOCS / "benchmark-tables.md").write_text(tables_page(runs), encoding="utf-8")
    for page, name, part in marked_parts(runs):
        page.write_text(filled(page, name, part), encoding="utf-8")
    speed_chart(having(runs, "main")).savefig(DOCS / "images/speed.png", dpi=110)
    length_chart(having(runs, "length")).savefig(DOCS / "images/length.png", dpi=110)


if __name__ == "__main__":
    main()
