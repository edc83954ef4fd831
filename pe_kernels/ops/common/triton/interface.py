"""The structs in which the C++ ops describe a call. ``csrc/interface.h`` explains each field."""

from ctypes import Structure, c_bool, c_float, c_int32, c_int64, c_void_p
from typing import Any

import torch

# Its enums, in order.
DTYPES = (
    None,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int32,
    torch.int64,
)
LAYOUTS = ("copy", "half", "interleaved")
SOURCES = (None, "table", "frequencies")
FLOAT32, INT32, INT64 = map(DTYPES.index, (torch.float32, torch.int32, torch.int64))

# An address, or the offset: what differs from call to call, and has no part in the tiling.
Variable = c_void_p


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Segment(Structure):
    _fields_ = _fields(c_int64, "pairing channel width first_freq")


class TensorDesc(Structure):
    _fields_ = _fields(c_int64, "batch heads in_batch in_seq in_head out_batch out_seq out_head")


class TableDesc(Structure):
    _fields_ = _fields(c_int64, "type batch seq head entry")


class Angles(Structure):
    _fields_ = (
        *_fields(c_int64, "source heads pairs pairing per_channel"),
        *_fields(TableDesc, "cos sin"),
    )


class Geometry(Structure):
    _fields_ = (
        *_fields(c_int64, "kind type width position_type offset_type axes num_freqs unit_gain"),
        *_fields(c_int64, "inverse num_segments"),
        ("segments", Segment * 16),
        *_fields(c_int64, "given_out length counting position_batch position_seq position_axis"),
        *_fields(c_int64, "offset_batch offset_seq rows row_stride unencoded_id"),
        *_fields(c_int64, "table_rows table_stride"),
        ("tensors", TensorDesc * 2),
        *_fields(c_int64, "id_type table_type"),
        *_fields(c_float, "scale ramp_length"),
        ("drop_below", c_int32),
        ("kept_factor", c_float),
        ("angles", Angles),
    )


class Buffers(Structure):
    _fields_ = (
        *_fields(Variable * 2, "in_ out"),
        *_fields(Variable, "ids table positions offsets freqs seed token_numbers scales offset"),
        *_fields(Variable, "cos sin"),
    )


class Encode(Structure):
    _fields_ = (("g", Geometry), ("io", Buffers))


class Frequencies(Structure):
    _fields_ = (
        *_fields(c_int64, "axes heads pairs num_freqs axis_stride head_stride pair_stride"),
        ("gain", c_float),
        *_fields(Variable, "in_ out"),
    )


class NormParameter(Structure):
    _fields_ = (
        *_fields(c_int64, "type rows stride"),
        *_fields(Variable, "data grad partials"),
        ("by_head", c_int64),
    )


class NormTensor(Structure):
    _fields_ = (
        *_fields(c_int64, "batch length heads in_batch in_seq in_head out_batch out_seq out_head"),
        *_fields(c_int64, "grad_batch grad_seq grad_head group partial_rows rows_per_chunk"),
        *_fields(Variable, "in_ grad out"),
        *_fields(NormParameter, "weight bias"),
        ("freq_partials", Variable),
    )


class HeadCopy(Structure):
    _fields_ = (
        *_fields(c_int64, "batch length heads in_batch in_seq in_head out_batch out_seq out_head"),
        ("group", c_int64),
        *_fields(Variable, "in_ out"),
    )


class Norm(Structure):
    _fields_ = (
        ("g", Geometry),
        ("io", Buffers),
        ("tensors", NormTensor * 2),
        ("copies", HeadCopy * 3),
        *_fields(c_float, "eps weight_offset"),
        *_fields(c_bool, "across_heads has_norm center is_fused adds_to_freq_grad"),
        ("freq_grad", Variable),
    )


class EmbedBackward(Structure):
    _fields_ = (
        *_fields(c_int64, "tokens middle inner outer_stride middle_stride inner_stride"),
        *_fields(c_int64, "batch batch_step seq_step shift chunks"),
        ("g", Geometry),
        ("io", Buffers),
        *_fields(c_int64, "out_type num_rows skipped_id"),
        *_fields(Variable, "grad out"),
        ("scale", c_float),
        *_fields(Variable, "scales sorted_ids order starts partials"),
    )


class Term(Structure):
    _fields_ = (
        *_fields(c_int64, "type id_type"),
        ("strides", c_int64 * 3),
        *_fields(c_int64, "rows row_stride"),
        *_fields(Variable, "data ids"),
    )


class EmbedSum(Structure):
    _fields_ = (
        ("g", Geometry),
        ("io", Buffers),
        ("sizes", c_int64 * 3),
        *_fields(c_int64, "seq_dim batch_dim count"),
        ("terms", Term * 32),
        *_fields(c_bool, "has_norm center"),
        ("eps", c_float),
        *_fields(c_int64, "weight_type bias_type"),
        *_fields(Variable, "weight bias"),
        ("grad_type", c_int64),
        ("grad_strides", c_int64 * 3),
        ("chunks", c_int64),
        *_fields(Variable, "grad partials"),
    )


class SortIds(Structure):
    _fields_ = (
        *_fields(c_int64, "id_type num_rows tokens tile tiles"),
        *_fields(Variable, "ids sorted_ids order starts keys narrowed"),
    )


def itemsize(element_type: int) -> int:
    """Of a type that the kernels compute in."""
    return 4 if element_type == FLOAT32 else 2
