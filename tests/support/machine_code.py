"""Reads the sm_90 machine code of both GPU backends' main paths. Needs no GPU.

    python -m tests.support.machine_code

Instructions per element are an upper bound: a loop that stores counts as often as the launch for
that shape goes round it, and every other instruction counts once, taken or not.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import pe_kernels as pe
from pe_kernels.backends import cuda
from pe_kernels.core.interface import Pairing
from tests.support import backends, builds, no_gpu_driver

LIMITS = {"embed": 16, "rotary": 8}


def calls():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    for batch, length in ((16, 1024), (1, 32768)):
        ids, weight = empty(batch, length, dtype=torch.int64), empty(32000, 1024)
        yield f"embed {batch}x{length}x1024", partial(pe.embed, ids, weight, pe.Sinusoidal(1024))
    for layout in ("half", "interleaved"):
        q, k = (empty(1, 8192, heads, 128) for heads in (32, 8))
        yield f"rotary {layout}", partial(pe.Rotary(128, layout=layout), q, k, seq_dim=1)


def cuobjdump(*arguments):
    from triton import knobs

    command = [knobs.nvidia.cuobjdump.path, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def measure(sass, elements):
    """`elements` is what one thread writes."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    code = [(at, text) for at, text in code if not text.startswith("NOP")]
    jumps = [(at, re.search(r"BRA.*0x([0-9a-f]+)", text)) for at, text in code]
    loops = [
        [text for at, text in code if int(jump[1], 16) <= at <= end] for end, jump in jumps if jump
    ]
    whole = [text for _, text in code]
    (loop,) = [each for each in loops if any("STG" in text for text in each)] or [whole]
    stores = [text for _, text in code if "STG" in text]
    stored = 8 * sum("STG" in text for text in loop)
    total = len(code) + len(loop) * (-(-elements // stored) - 1)
    return {
        "128-bit loads": 8 * sum(bool(re.search(r"LDG\S*\.128", text)) for text in loop) >= stored,
        "128-bit stores": all(".128" in text for text in stores),
        "spills": sum(bool(re.search(r"\b(LDL|STL)\b", text)) for _, text in code),
        "float64": sum(bool(re.search(r"\bD(ADD|MUL|FMA|SETP)\b|\.F64", text)) for _, text in code),
        "instructions per element": round(total / elements, 1),
    }


def of_cuda(call, listing):
    backend = backends.HostCuda(builds.cuda_tiling())
    backend.device_type = "meta"
    with backends.activate("cuda", backend), backends.launching_on_meta():
        call()
    lean, along_seq, pairing, walk = map(backend.library.functions.show_tiling, range(4))
    assert lean
    if pairing != Pairing.COPY:
        adjacent = int(pairing == Pairing.INTERLEAVED)
        name, packets = f"6rotateINS_8BFloat16ELi8ELb{adjacent}ELb1E", 2
    else:
        term = "11CountedTerm" if along_seq else "10SharedTerm"
        name, packets = f"3addINS_8BFloat16ELi8ELNS_6SourceE1ENS_{term}", 1
    (sass,) = [each for each in listing.split("Function : ")[1:] if name in each.split("\n")[0]]
    return measure(sass, 8 * packets * walk)


def of_triton(call):
    with no_gpu_driver.compiling_for("sm_90", "meta") as launches:
        outputs = call()
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    (launch,) = launches
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(launch.binary)
        sass = cuobjdump("-sass", file.name)
    return measure(sass, sum(y.numel() for y in outputs) // (launch.grid[0] * launch.threads))


def report():
    rows = {f"triton {name}": of_triton(call) for name, call in calls()}
    library = cuda.BACKEND.library.path
    if library.exists() and "sm_90" in cuobjdump("-lelf", library):
        listing = cuobjdump("-sass", "-arch", "sm_90", library)
        rows |= {f"cuda {name}": of_cuda(call, listing) for name, call in calls()}
    return rows


if __name__ == "__main__":
    rows = report()
    if "--json" in sys.argv:
        print(json.dumps(rows))
    else:
        print(*(f"{name}: {row}" for name, row in rows.items()), sep="\n")
