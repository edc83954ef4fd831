"""The C interface of the kernels, described once.

``csrc/build.py`` writes the header from this file, and Python packs the same classes, so the two
cannot disagree. The build runs it without torch: it imports only the standard library.

A kernel takes three structs, by how often they change:

=======  ===============================================================
options  dtypes, widths and flags
sizes    lengths and strides, in elements. Each member is a flat struct.
buffers  addresses, then numbers, of one call
=======  ===============================================================

Python has checked all that does not depend on a tensor's values. Kernels check ids and the rows of
a learned table. Every field takes eight bytes, so no struct has padding.
"""

import functools
import typing
import zlib
from enum import IntEnum
from typing import Annotated, Any, NamedTuple

MAX_RUNS = 16
MAX_AXES = 16
MAX_TILES = 16  # of ids that a GPU groups by its own kernels
MAX_TILE = 4096

# In a struct of buffers, inputs and numbers are the call's fields of the same names. Constants are
# filled in order. A tensor that the call does not have is null.
Input = Annotated[Any, "input"]
Output = Annotated[Any, "output"]
Constant = Annotated[Any, "constant"]
Address = Annotated[int, "address"]


class Type(IntEnum):
    ABSENT = 0
    FLOAT32 = 1
    BFLOAT16 = 2
    FLOAT16 = 3
    FLOAT64 = 4
    INT32 = 5
    INT64 = 6


class Kind(IntEnum):
    NONE = 0
    SINUSOIDAL = 1
    ROTARY = 2
    LEARNED = 3
    NORMALIZED = 4


class Pairing(IntEnum):
    COPY = 0
    HALF = 1
    INTERLEAVED = 2


class Status(IntEnum):
    """What a kernel returns. Positive values are CUDA's errors."""

    OK = 0
    BAD_ID = -1
    BAD_POSITION = -2
    NO_MEMORY = -3


class Field(IntEnum):
    """The rows of the wave table. Each has ``slots`` 32-bit entries, padded with zeros."""

    STEP_LOW = 0
    STEP_HIGH = 1
    PHASE = 2
    GAIN = 3
    RATE = 4
    AXIS = 5


class InstructionSet(IntEnum):
    BASELINE = 0
    AVX2 = 1
    AVX512 = 2


class Target(NamedTuple):
    """Where a kernel runs: its last argument."""

    instruction_set: int = 0  # the best that a CPU kernel may use
    huge_pages: int = 0  # whether a CPU kernel asks for them, for a large output
    stream: Address = 0  # of the current GPU
    busy_threads: int = 0  # a GPU's walks shorten until there are about this many


class Run(NamedTuple):
    """Adjacent channels that a rotation pairs in one way, or copies."""

    pairing: int
    channel: int
    width: int
    slot: int  # of its first pair


class RowOptions(NamedTuple):
    """The rows of channels, and what position does to them."""

    kind: int
    type: int
    width: int
    position_type: int
    offset_type: int
    axes: int
    slots: int
    unit_gain: int
    inverse: int
    run_count: int
    runs: Annotated[tuple[Run, ...], MAX_RUNS]
    given_out: int = 0  # the outputs are the caller's: each may be its input, and have any strides


class TokenSizes(NamedTuple):
    """The length, and the strides of positions and offsets over (batch, seq, axis)."""

    length: int
    counting: int  # 1 where the index along seq is the position
    position_batch: int = 0
    position_seq: int = 0
    position_axis: int = 0
    offset_batch: int = 0
    offset_seq: int = 0


class Operand(NamedTuple):
    """One input with its output, as (batch, seq, head, channels). All heads share a position.

    With ids, the ``in_`` strides step through the ids.
    """

    batch: int = 0
    heads: int = 0
    in_batch: int = 0
    in_seq: int = 0
    in_head: int = 0
    out_batch: int = 0
    out_seq: int = 0
    out_head: int = 0


class LookupSizes(NamedTuple):
    """The weight, and the table of a learned encoding."""

    rows: int = 0
    row_stride: int = 0
    unencoded_id: int = -1
    table_rows: int = 0
    table_stride: int = 0


class DropoutOptions(NamedTuple):
    """With a seed, an element whose 16 random bits are below the threshold is dropped."""

    threshold: int
    factor: float  # of one that is kept


class EncodeOptions(NamedTuple):
    rows: RowOptions
    dropout: DropoutOptions
    id_type: int
    table_type: int
    ramp_length: float  # of a normalized encoding


class EncodeSizes(NamedTuple):
    tokens: TokenSizes
    lookup: LookupSizes
    x: Operand
    k: Operand


class EncodeBuffers(NamedTuple):
    x: Input  # with ids, the weight
    k: Input
    ids: Input
    table: Input
    positions: Input
    offsets: Input
    seed: Input
    token_numbers: Input  # in the output's memory order; without them a token's is its place there
    scales: Input  # one float32, in place of scale
    out: Output
    k_out: Output
    waves: Constant
    offset: int
    scale: float


class SumOptions(NamedTuple):
    rows: RowOptions  # of the gradient, which is masked and then turned back
    dropout: DropoutOptions
    out_type: int
    id_type: int
    num_rows: int
    skipped_id: int


class GradientRows(NamedTuple):
    """Token t's gradient is the row at (t / inner / middle, t / inner % middle, t % inner)."""

    tokens: int
    middle: int
    inner: int
    outer_stride: int
    middle_stride: int
    inner_stride: int


class TokenPlaces(NamedTuple):
    """Token t has the position at (t / batch_step % batch, t / seq_step % length)."""

    batch: int = 1
    batch_step: int = 1
    seq_step: int = 1


class Chunks(NamedTuple):
    """A GPU sums the tokens, sorted by id, in chunks of ``2 ** shift``."""

    shift: int = 0
    chunks: int = 0


class SumSizes(NamedTuple):
    grad: GradientRows
    tokens: TokenSizes
    places: TokenPlaces
    chunks: Chunks


class SumBuffers(NamedTuple):
    """A GPU's kernel reads the ids only as ``group_ids`` leaves them."""

    grad: Input
    ids: Input  # contiguous
    positions: Input
    offsets: Input
    seed: Input
    token_numbers: Input  # contiguous
    scales: Input
    out: Output
    sorted_ids: Output
    order: Output
    starts: Output
    partials: Output  # two rows a chunk: for the id that it continues, and the one it leaves open
    waves: Constant
    offset: int
    scale: float


class GroupOptions(NamedTuple):
    id_type: int
    num_rows: int


class Tiles(NamedTuple):
    tokens: int
    tile: int  # a power of two
    tiles: int


class GroupSizes(NamedTuple):
    ids: Tiles


class GroupBuffers(NamedTuple):
    """``Groups`` in ``ops/grouping.py`` explains the outputs."""

    ids: Input
    sorted_ids: Output
    order: Output
    starts: Output
    keys: Output  # scratch: each tile sorted, and filled up with keys above all others


class NormOptions(NamedTuple):
    rows: RowOptions  # with no encoding, one run that copies
    q_weight_type: int
    k_weight_type: int
    across_heads: int
    eps: float
    weight_offset: float


class NormOperand(NamedTuple):
    """q or k, as (batch, seq, head, channels). Without an encoding their lengths may differ."""

    batch: int = 0
    length: int = 0
    heads: int = 0
    weight_rows: int = 1  # or one for each head
    weight_stride: int = 0
    in_batch: int = 0
    in_seq: int = 0
    in_head: int = 0
    out_batch: int = 0
    out_seq: int = 0
    out_head: int = 0
    grad_batch: int = 0
    grad_seq: int = 0
    grad_head: int = 0
    # Of scratch for the weight's gradient. A chunk takes weight_rows, or across heads one for each.
    partial_rows: int = 0


class NormSizes(NamedTuple):
    tokens: TokenSizes
    q: NormOperand
    k: NormOperand


class NormBuffers(NamedTuple):
    q: Input
    k: Input
    q_weight: Input
    k_weight: Input
    positions: Input
    offsets: Input
    q_out: Output
    k_out: Output
    waves: Constant
    offset: int


class NormGradientBuffers(NamedTuple):
    """An output is the gradient of the input that it is named for, if that is wanted."""

    q: Input
    k: Input
    q_weight: Input
    k_weight: Input
    q_grad: Input
    k_grad: Input
    positions: Input
    offsets: Input
    q_out: Output
    k_out: Output
    q_weight_out: Output
    k_weight_out: Output
    q_partials: Output
    k_partials: Output
    waves: Constant
    offset: int


class Kernel(NamedTuple):
    """``int pe_<name>(options, sizes, buffers, target)``. A library need not have them all."""

    name: str
    options: type[Any]
    sizes: type[Any]
    buffers: type[Any]


ENCODE = Kernel("encode", EncodeOptions, EncodeSizes, EncodeBuffers)
SUM_ROWS = Kernel("sum_rows", SumOptions, SumSizes, SumBuffers)
GROUP_IDS = Kernel("group_ids", GroupOptions, GroupSizes, GroupBuffers)
NORM_ROTATE = Kernel("norm_rotate", NormOptions, NormSizes, NormBuffers)
NORM_ROTATE_BACKWARD = Kernel("norm_rotate_backward", NormOptions, NormSizes, NormGradientBuffers)

# The other functions, each with its result and then its parameters.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "pe_interface_digest": (int,),
    "pe_use_threads": (None, Address, Address),
    "pe_instruction_set": (str, int),
    "pe_can_run": (int,),
    "pe_describe_error": (str, int),
}

_C_TYPES: dict[Any, str] = {
    None: "void",
    int: "int64_t",
    float: "double",
    str: "const char*",
    Input: "const void*",
    Output: "void*",
    Constant: "const void*",
    Address: "void*",
}


def members(struct: type[Any]) -> dict[str, Any]:
    return dict(struct.__annotations__)


def array(annotation: Any) -> tuple[Any, int] | None:
    """The element type and length of a member that is an array."""
    if typing.get_origin(annotation) is not Annotated or annotation in _C_TYPES:
        return None
    elements, length = typing.get_args(annotation)
    return typing.get_args(elements)[0], length


def _constant(name: str) -> str:
    return "k" + name.title().replace("_", "")


def _member(name: str, annotation: Any) -> str:
    if found := array(annotation):
        return f"{found[0].__name__} {name}[{found[1]}];"
    return f"{_C_TYPES.get(annotation) or annotation.__name__} {name};"


def _declaration(name: str, value: Any) -> str | None:
    if isinstance(value, int):
        return f"constexpr int {_constant(name)} = {value};"
    if isinstance(value, Kernel):
        structs = (value.options, value.sizes, value.buffers, Target)
        parameters = ", ".join(f"const {each.__name__}*" for each in structs)
        return f"PE_EXPORT int pe_{value.name}({parameters});"
    if not isinstance(value, type) or value.__module__ != __name__ or value is Kernel:
        return None
    if issubclass(value, IntEnum):
        entries = ", ".join(f"{_constant(each.name)} = {each.value}" for each in value)
        return f"enum {name} : int {{ {entries} }};"
    return f"struct {name} {{ {' '.join(_member(*each) for each in members(value).items())} }};"


def _declarations() -> str:
    lines = [_declaration(name, value) for name, value in globals().copy().items()]
    for name, types in FUNCTIONS.items():
        result, *parameters = (_C_TYPES[each] for each in types)
        lines.append(f"PE_EXPORT {result} {name}({', '.join(parameters)});")
    return "\n".join(filter(None, lines))


@functools.cache
def digest() -> int:
    """Changes with any name, type, value or order above. A library holds that of its build."""
    return zlib.crc32(_declarations().encode())


def header() -> str:
    return (
        "// Written by pe_kernels/core/interface.py, which explains every field.\n"
        "#pragma once\n#include <cstdint>\n"
        '#define PE_EXPORT extern "C" __attribute__((visibility("default")))\n'
        f"namespace pe {{\n{_declarations()}\nconstexpr int64_t kDigest = {digest()};\n}}\n"
    )
