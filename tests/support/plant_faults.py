"""Plants faults in a copy of the project, one at a time. The suite must catch each.

`make faults` plants them all. Arguments keep those in the files named, or with `tests/backends/gpu`
those for the mock.
"""

import os
import platform
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from pe_kernels.core import libraries
from tests.support import mock_cuda
from tests.support.builds import ROOT

MOCK = "tests/backends/gpu"  # on the mock of CUDA, with the Python that CUDA_PYTHON names

# The tests to run, a file, a piece of it, and what to put there.
FAULTS = [
    ("cpp", "csrc/cpu/position_rows.h", "increment_low * high", "0"),
    ("cpp", "csrc/cpu/position_rows.h", "splat(-1.0f / 720)", "splat(-1.0f / 725)"),
    # Ties round away from zero, whichever instruction set's code follows.
    ("cpp", "csrc/cpu/simd.h", "(Words)v;\n#if", "(Words)v | 1;\n#if"),
    ("cpp", "csrc/cpu/tile.h", "b == cached.b && ", ""),
    ("cpp", "csrc/cpu/embed_backward.h", "(cut - low) * a.g", "(cut - low) * 4 * a.g"),
    ("cpp", "csrc/cpu/backend.cpp", "if (ids[t] != a.skipped_id)", "if (true)"),
    ("cuda", "csrc/cuda/embed_backward.cu", "inside && n <= last", "inside && n < last"),
    ("cuda", "csrc/cuda/add.cu", "given += g.position_seq", "given += 1"),
    ("cuda", "csrc/cuda/tiling.h", "(data) % 16 == 0", "(data) % 2 == 0"),
    ("triton", "pe_kernels/ops/add/triton.py", "increment * TOKENS", "increment"),
    ("gradcheck", "pe_kernels/ops/rope/op.py", "inverse=not is_inverse", "inverse=True"),
    ("cpp", "csrc/torch/spec.cpp", "(halves + 1) >> 1", "(halves >> 30) << 29"),
    ("bad_arguments", "csrc/torch/rope_checks.cpp", "(is_packed || size_at", "(true || size_at"),
    ("bad_arguments", "pe_kernels/ops/rope/checks.py", "shared.append(where.batch)", "pass"),
    ("cpp", "csrc/torch/tokens.cpp", "x.in_batch == x.heads * x.in_head", "true"),
    ("cpp", "csrc/cpu/norm_rotate.h", "splat(total / count)", "splat(total / (count + 0.001f))"),
    ("cpp", "csrc/cpu/norm_tasks.h", "c < chunks; ++c", "c < (chunks + 1) / 2; ++c"),
    ("cpp", "csrc/cpu/norm_rotate.h", "tile.position_row(i));", "tile.position_row(0));"),
    ("cuda", "csrc/cuda/reduce.cuh", "= values[j];\n  sync_block();", "= values[j];"),
    ("cuda", "csrc/cuda/norm_tokens.cu", "sync_block();  // the previous", "// the previous"),
    ("cuda", "csrc/cuda/norm_sweeps.cu", "own.weight_sums, round)", "own.weight_sums, false)"),
    ("cuda", "csrc/cuda/norm_tiling.h", "&& is_aligned(x.grad)", ""),
    ("cuda", "csrc/cuda/pairs.cuh", "width - apart - slice * V", "width - apart"),
    ("triton", "pe_kernels/ops/rope/triton/norm.py", "grad_offset += desc.grad_head", "pass"),
    ("cpp", "csrc/torch/rope_launch.cpp", "? given.in.strides[0] :", "? width :"),
    ("cpp", "csrc/cpu/dropout.h", ">= threshold", "> threshold"),
    ("frequent", "csrc/cpu/embed_backward.h", "a.io, t) + first, width", "a.io, t), width"),
    ("cuda", "csrc/cuda/dropout.cuh", "index >> 35", "index >> 36"),
    ("cuda", "csrc/cuda/sort_ids.cu", "  advance(1);", ""),
    ("triton", "pe_kernels/ops/embed_backward/triton/sort_ids.py", " <= own_ids", " < own_ids"),
    ("cuda", "csrc/cuda/tiling.h", "&& is_aligned(io.out[0])", ""),
    ("reference", "pe_kernels/ops/rope/overlap.py", "-other.size < distance", "0 <= distance"),
    ("cpp", "csrc/torch/overlap.cpp", "return gap >= 0 &&", "return distance >= 0 &&"),
    ("cpp", "pe_kernels/ops/rope/out.py", "increment_version(args.out)  # which", "pass  #"),
    ("cpp", "csrc/torch/rope_launch.cpp", "skipped = first_rotated;", ""),
    ("reference", "pe_kernels/ops/rope/out.py", "-1, spec.start, spec.dim", "-1, 0, spec.dim"),
    (
        "cpp",
        "csrc/cpu/table_rows.h",
        "-1.0f, second + g.num_freqs, out + g.num_freqs",
        "-1.0f, out + g.num_freqs, second + g.num_freqs",
    ),
    ("cpp", "csrc/cpu/tile.h", "head == cached.head && ", ""),
    ("cpp", "csrc/cpu/frequency_gradient.h", "a.adds_to_freq_grad ?", "false ?"),
    ("cpp", "csrc/cpu/frequency_gradient.h", "c < chunks[tensor]", "c < min(chunks[tensor], 1)"),
    ("cpp", "csrc/frequencies.h", "turn_bits(exponent + 96)", "0"),
    ("cpp", "csrc/torch/tokens.cpp", "table->seq = std::exchange(table->batch, 0);", ""),
    ("misshapen", "csrc/torch/rope_angles.cpp", "(may_be_one && cos", "(true && cos"),
    ("cuda", "csrc/cuda/tensor_angles.cuh", "sin[V + i] = -first;", "sin[V + i] *= -1;"),
    ("cuda", "csrc/cuda/frequency_sums.cuh", "s, first_axis() + axis)", "s, axis)"),
    ("cuda", "csrc/cuda/norm_tokens.cu", "round || t)", "t)"),
    ("cuda", "csrc/cuda/tiling.h", "while (g.angles.heads > 1 &&", "while (false &&"),
    ("triton", "pe_kernels/ops/rope/triton/angles.py", "(heads // angle_heads)", "heads"),
    ("triton", "pe_kernels/ops/rope/triton/frequencies.py", "exponent + 96", "exponent + 95"),
    ("cpp", "pe_kernels/ops/rope/reference_angles.py", "-(grad_u * v)", "(grad_u * v)"),
    ("cpp", "pe_kernels/ops/rope/op.py", "return schema.swap(found)", "return found"),
    ("cpp", "pe_kernels/ops/rope/rearrange.py", "= 1, rank - 3, 2", "= 1, rank - 3, 1"),
    ("cpp", "csrc/torch/spec.cpp", "each.quarter = *only;", "each.quarter = 0;"),
    ("reference", "pe_kernels/ops/rope/reference_angles.py", "+ carry.round().long()", ""),
    ("cpp", "csrc/cpu/head_rows.h", "std::memset(out, 0, bytes);", ""),
    ("cpp", "csrc/cpu/head_rows.h", "member(size ? range.h % size : 0)", "member(0)"),
    ("cpp", "csrc/cpu/norm_rotate.h", "kCenter ? -means[row] : 0.0f", "0.0f"),
    ("cpp", "csrc/cpu/norm_rotate.h", "ahead) - first, n)", "ahead), n)"),
    ("cpp", "csrc/torch/rope_split.cpp", "part != kQueries || queries == 1", "part != kQueries"),
    ("cpp", "pe_kernels/ops/rope/streams.py", "call.offset + start", "call.offset"),
    ("cuda", "csrc/cuda/copy_heads.cu", "x.group ? h : 0", "0"),
    ("cuda", "csrc/cuda/norm_row.cuh", "    subtract(first);", ""),
    ("cuda", "csrc/cuda/norm_slices.cuh", "(x.grad ? stored : h)", "h"),
    ("cuda", "csrc/cuda/norm_tokens.cu", "if (!kBackward) load(t + 1);", ""),
    ("triton", "pe_kernels/ops/rope/triton/norm.py", "pair < WIDTH // 2", "pair <= WIDTH // 2"),
    ("triton", "pe_kernels/ops/rope/triton/copy_heads.py", "sizes.group * 2", "sizes.group"),
    ("triton", "pe_kernels/ops/embed_backward/triton/sort_ids.py", "(probe < n)", "(probe <= n)"),
    ("triton", "pe_kernels/ops/common/triton/launch.py", "= variables[index]", "= variables[0]"),
    # On the way to a GPU: the device guard, the stream, and the check for a capture.
    ("cpp", "csrc/cpu/embed_sum.h", "- mean - correction)", "- mean)"),
    ("cpp", "csrc/cpu/embed_sum.h", "first_lanes(normed(x, i), n)", "normed(x, i) * 1.001f"),
    ("cpp", "csrc/terms.h", "(tokens + a.chunks - 1) / a.chunks", "tokens / a.chunks"),
    ("cpp", "csrc/torch/embed_sum.cpp", "own.batch + 3 - call.rank", "own.batch"),
    ("cpp", "pe_kernels/ops/embed_sum/gradients.py", "n == 0 and is_scaled)", "False)"),
    ("cuda", "csrc/cuda/embed_sum.cu", "    sync_block();\n    float scale", "    float scale"),
    ("cuda", "csrc/cuda/embed_sum.cu", "aligned = aligned && is_aligned(term.data);", ""),
    (
        "triton",
        "pe_kernels/ops/embed_sum/triton.py",
        "bias_sums += own_grad",
        "bias_sums = own_grad",
    ),
    (MOCK, "csrc/torch/device.cpp", "create_device_guard(index,", "create_device_guard(0,"),
    (MOCK, "csrc/torch/device.cpp", "get_stream(index, &stream)", "0"),
    (MOCK, "csrc/torch/device.cpp", "enter_stream(stream, index", "enter_stream(nullptr, index"),
    (MOCK, "csrc/torch/device.cpp", "      relax_capture_mode();", ""),
    (MOCK, "csrc/torch/tensor.cpp", "staged.handle(), false)", "staged.handle(), true)"),
    (MOCK, "csrc/torch/spec_cache.cpp", " || copy.stream == device.stream", " || true"),
    (MOCK, "csrc/torch/spec_cache.cpp", "if (is_capturing) is_captured_ = true;", ""),
    (MOCK, "csrc/cuda/runtime.cuh", "status != cudaStreamCaptureStatusNone", "false"),
    (MOCK, "csrc/torch/library.cpp", "device.check(device.backend.gpu->fault());", ""),
    (MOCK, "pe_kernels/ops/triton_backend.py", "torch.cuda.is_current_stream_capturing()", "False"),
    (MOCK, "pe_kernels/ops/common/triton/launch.py", "stream=stream)", "stream=0)"),
    (MOCK, "pe_kernels/ops/common/triton/launch.py", "self.cache(device,", "self.cache(0,"),
    (MOCK, "pe_kernels/ops/common/constants.py", "    if _is_capturing(device):", "    if False:"),
]
# The first two catch most faults, and quickly.
SUITE = ["backends/test_differential", "test_norm", "test_split", "ops/test_out"]
SUITE += ["ops/test_embed_backward", "ops/test_contract_values", "encodings/test_conventions"]
SUITE += ["ops/test_autograd", "ops/test_errors", "backends/test_sizes", "ops/test_cpp_ops"]
SUITE += ["encodings/test_rotary_table", "encodings/test_learned_rotary", "ops/test_dropout"]
SUITE += ["test_embed_sum"]


def build(folder):
    """Only the instruction set that runs here gets the fault, so the others compile once."""
    steps = runpy.run_path(str(Path(folder, "csrc/build.py")))
    sources = steps["cpu_kernels"](platform.machine().lower())
    unused = sources.keys() - {"backend", libraries.instruction_set()}
    sources |= {name: (ROOT / "csrc/cpu/kernels.cpp", sources[name][1]) for name in unused}
    with mock.patch.dict(steps["cpu"].__globals__, cpu_kernels=lambda machine: sources):
        shutil.copy(steps["cpu"](Path(folder, "build/cpu")), Path(folder, "pe_kernels"))


def is_caught(folder, selection):
    build(folder)
    files = [f"tests/{name}.py" for name in SUITE]
    selection += " and not (avx2 or baseline)"
    command = [sys.executable, "-m", "pytest", "-qx", *files, "-k", selection]
    if selection.startswith(MOCK):
        command = [os.environ["CUDA_PYTHON"], "-m", mock_cuda.__name__, "-m", "pytest", "-qx", MOCK]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    failed = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    return failed[0].split(" - ")[0] if failed else result.returncode < 0 and "a crash"


def main():
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for part in ("benchmarks", "csrc", "examples", "pe_kernels", "tests"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for selection in ("cpp", MOCK):
            assert not (failed := is_caught(folder, selection)), f"with no fault planted: {failed}"
        # By file, so that one build both takes a fault out and puts the next one in.
        for selection, name, right, wrong in sorted(FAULTS, key=lambda fault: fault[1]):
            if sys.argv[1:] and not {name, selection} & set(sys.argv[1:]):
                continue
            file = Path(folder, name)
            source = file.read_text()
            assert right in source, f"{name} no longer has {right!r}"
            file.write_text(source.replace(right, wrong))
            caught = is_caught(folder, selection)
            file.write_text(source)
            print(f"{name}: {right!r} -> {wrong!r}\n    {caught or 'MISSED'}", flush=True)
            missed += not caught
    return missed


if __name__ == "__main__":
    sys.exit(main())
