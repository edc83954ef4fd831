"""Reads the sm_90 machine code of both GPU backends' main paths. Needs no GPU.

    python -m tests.support.machine_code

Instructions per element are an upper bound: the innermost loop that stores rows counts as often as
the launch for that shape goes round it, and every other one counts once, taken or not.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import pe_kernels as pe
from pe_kernels.core import libraries
from pe_kernels.ops.rope.op import ROPE_BACKWARD
from tests.support import backends, builds, no_gpu_driver, ops

INTERLEAVED = 2  # kInterleaved


def empty(*shape, dtype=torch.bfloat16):
    """Nothing is launched, so its memory is never touched."""
    return torch.empty(shape, dtype=dtype)


def norm_calls(name, encoding, heads, **options):
    q, k = (empty(1, 8192, count, 128) for count in heads)
    weights = [empty(count * 128 if options.get("across_heads") else 128) for count in heads]
    is_learned = isinstance(encoding, pe.LearnedRotary)
    positions = empty(8192, 3, dtype=torch.float32) if isinstance(encoding, pe.Axial) else None
    given = {"positions": positions, "seq_dim": 1, **options}
    yield f"norm forward {name}", partial(pe.norm_rotate, q, k, encoding, *weights, **given)

    @torch.no_grad()
    def backward():
        spec, angles = encoding._describe(q, k)
        args = ops.rope_args(
            q, spec, k=k, positions=positions, seq_dim=1, **(angles or {}), **options
        )
        args = args.replace(norm=True, q_weight=weights[0], k_weight=weights[1])
        wanted = ["q", "k", "q_weight", "k_weight", *["frequencies"] * is_learned]
        return ROPE_BACKWARD.run(args.as_backward(wanted, q_grad=q, k_grad=k))

    yield f"norm backward {name}", backward


def calls():
    for batch, length in ((16, 1024), (1, 32768)):
        ids, weight = empty(batch, length, dtype=torch.int64), empty(32000, 1024)
        yield f"embed {batch}x{length}x1024", partial(pe.embed, ids, weight, pe.Sinusoidal(1024))
        dropping = partial(pe.embed, ids, weight, pe.Sinusoidal(1024), dropout=0.1)
        yield f"embed with dropout {batch}x{length}x1024", dropping
    for layout in ("half", "interleaved"):
        q, k = (empty(1, 8192, heads, 128) for heads in (32, 8))
        yield f"rotary {layout}", partial(pe.Rotary(128, layout=layout), q, k, seq_dim=1)
    half = pe.Rotary(128, layout="half")
    axial = pe.Axial(*(pe.Rotary(dim, layout="interleaved") for dim in (16, 56, 56)))
    yield from norm_calls("half", half, (32, 8))
    yield from norm_calls("three axes", axial, (24, 24))
    yield from norm_calls("across heads", half, (16, 16), across_heads=True)
    table = pe.RotaryTable(*empty(2, 8192, 128), layout="half")
    yield from norm_calls("with a table", table, (32, 8))
    yield from norm_calls("learned", pe.LearnedRotary(half.frequencies, layout="half"), (32, 8))


def cuobjdump(*arguments):
    from triton import knobs

    command = [knobs.nvidia.cuobjdump.path, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def measure(label, sass, elements):
    """`elements` is what one thread writes."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    code = [(at, text) for at, text in code if not text.startswith("NOP")]
    jumps = [(at, re.search(r"BRA.*0x([0-9a-f]+)", text)) for at, text in code]
    loops = [
        [text for at, text in code if int(jump[1], 16) <= at <= end] for end, jump in jumps if jump
    ]
    whole = [text for _, text in code]
    storing = [each for each in loops if any(re.search(r"STG\S*\.128", text) for text in each)]
    loop = min(storing or [whole], key=len)
    # After its loop, a norm's backward stores one row of partial sums.
    stores = [text for text in (loop if "backward" in label else whole) if "STG" in text]
    stored = 8 * sum("STG" in text for text in loop)
    total = len(code) + len(loop) * (-(-elements // stored) - 1)
    return {
        "128-bit loads": 8 * sum(bool(re.search(r"LDG\S*\.128", text)) for text in loop) >= stored,
        # The read-only path shows as CONSTANT, and rows that are rotated in place must not take it.
        "rows may be written": 8 * sum(bool(re.search(r"LDG\S*\.128 ", t)) for t in loop) >= stored,
        "128-bit stores": all(".128" in text for text in stores),
        "spills": sum(bool(re.search(r"\b(LDL|STL)\b", text)) for _, text in code),
        "float64": sum(bool(re.search(r"\bD(ADD|MUL|FMA|SETP)\b|\.F64", text)) for _, text in code),
        "instructions per element": round(total / elements, 1),
    }


def of_cuda(label, call, kernels):
    library = ctypes.CDLL(builds.cuda_tiling())
    with backends.cuda_on_the_host(library):
        call()
    is_fast_path, other_kernel, pairing, rows_per_thread = map(library.show_tiling, range(4))
    assert is_fast_path
    adjacent = int(pairing == INTERLEAVED)
    if label.startswith("norm"):
        kernel = "11norm_tokens" if other_kernel else "10norm_heads"
        backward = int("backward" in label)
        flags = f"ELb{backward}ELb{int('table' in label or 'learned' in label)}ELb0E"
        name, packets = f"{kernel}INS_8BFloat16ELNS_11SliceLayoutE{adjacent}{flags}", 2
    elif label.startswith("rotary"):
        name, packets = f"6rotateINS_8BFloat16ELi8ELb{adjacent}ELb1E", 2
    else:
        position_row = "19CountingPositionRow" if other_kernel else "17SharedPositionRow"
        flags = f"ELb{other_kernel}ELb{int('dropout' in label)}E"
        name, packets = f"3addINS_8BFloat16ELi8ELNS_9RowSourceE1ENS_{position_row}ILi8EE{flags}", 1
    (kernel,) = [each for each in kernels if name in each]
    sass = cuobjdump("-sass", "-arch", "sm_90", "-fun", kernel, libraries.cuda().path)
    return measure(label, sass, 8 * packets * rows_per_thread)


def of_triton(label, call):
    with no_gpu_driver.compiling_for("sm_90") as launches:
        outputs = call()
    outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]
    (launch,) = [x for x in launches if x.name not in ("convert_frequencies", "sum_partials")]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(launch.binary)
        sass = cuobjdump("-sass", file.name)
    return measure(
        label, sass, sum(y.numel() for y in outputs[:2]) // (launch.grid[0] * launch.threads)
    )


def report():
    rows = {f"triton {name}": of_triton(name, call) for name, call in calls()}
    library = libraries.cuda().path
    if library.exists() and "sm_90" in cuobjdump("-lelf", library):
        kernels = re.findall(r"Function (\w+):", cuobjdump("-res-usage", "-arch", "sm_90", library))
        rows |= {f"cuda {name}": of_cuda(name, call, kernels) for name, call in calls()}
    return rows


if __name__ == "__main__":
    rows = report()
    if "--json" in sys.argv:
        print(json.dumps(rows))
    else:
        print(*(f"{name}: {row}" for name, row in rows.items()), sep="\n")
