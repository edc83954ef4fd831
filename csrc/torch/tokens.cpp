#include "tokens.h"

#include <utility>

namespace pe {
namespace {

// Of 2-D positions, which are over batch and sequence in the order of the input.
struct PositionDims {
  int seq = 0, batch = kNoDim;

  PositionDims(const Spec& spec, const Tensor& positions, const TokenDims& dims) {
    if (positions.dim - (spec.num_axes > 0) != 2) return;
    seq = dims.seq != 0;
    batch = 1 - seq;
  }
};

}  // namespace

TokenDims::TokenDims(const Tensor& x, int count, std::optional<int64_t> seq_dim) : count(count) {
  x.require(count >= 1 && count <= 3, "have a sequence dim, and at most a batch and heads too");
  int64_t given = seq_dim.value_or(count - 1);
  if (given < 0) given += x.dim;
  if (given < 0 || given >= count) {
    x.refuse("have a sequence at seq_dim=" + std::to_string(*seq_dim));
  }
  seq = given;
  batch = count < 2 ? kNoDim : seq == 0;
  head = count < 3 ? kNoDim : 3 - seq - batch;
}

void PositionArguments::check(const Spec& spec, const Tensor& x, const TokenDims& dims) const {
  const int64_t rows = size_at(x, dims.batch);
  if (positions) {
    positions.check(x);
    positions.require(spec.kind != kNone, "be None without an encoding");
    const bool is_real = is_kernel_float(positions.type) || positions.type == kFloat64;
    positions.require(positions.is_integer() || (is_real && spec.kind != kLearned),
                      spec.kind == kLearned ? "hold integers" : "hold integers or real numbers");
    const PositionDims own(spec, positions, dims);
    const int64_t count = positions.dim - (spec.num_axes > 0);
    const int64_t own_rows = size_at(positions, own.batch);
    const bool fits = (count == 1 || (count == 2 && dims.count > 1)) &&
                      positions.sizes[own.seq] == x.sizes[dims.seq] &&
                      (own_rows == 1 || own_rows == rows) &&
                      (spec.num_axes == 0 || positions.width() == spec.num_axes);
    positions.require(fits, "be over the sequence, or over batch and sequence, and then any axes");
  } else if (spec.num_axes) {
    refuse("positions must be given for an encoding over axes, got None");
  }
  if (offsets) {
    offsets.check(x);
    offsets.require(offsets.is_integer(), "hold integers");
    offsets.require(offsets.dim <= 1 && (offsets.numel() == 1 || offsets.numel() == rows),
                    "have one entry, or one for each batch row");
  }
}

void PositionArguments::make_readable(const Spec& spec) {
  if (spec.kind == kNone) offsets = {};
  positions.widen();
  offsets.widen();
}

bool PositionArguments::are_per_row(const Spec& spec, const TokenDims& dims) const {
  return (offsets && offsets.numel() != 1) ||
         (positions && size_at(positions, PositionDims(spec, positions, dims).batch) != 1);
}

KernelDims describe_positions(Geometry* g, Buffers* io, const Spec& spec,
                              const PositionArguments& given, const Tensor& x,
                              const TokenDims& dims) {
  const Tensor &positions = given.positions, &offsets = given.offsets;
  io->positions = positions.data();
  io->offsets = offsets.data();
  io->offset = given.offset;
  g->position_type = positions.type;
  g->offset_type = offsets.type;
  g->length = x.sizes[dims.seq];
  g->counting = !positions && g->length > 1;
  if (positions) {
    const PositionDims own(spec, positions, dims);
    g->position_seq = positions.strides[own.seq];
    g->position_batch = stride_at(positions, own.batch);
    g->position_axis = spec.num_axes ? positions.strides[positions.dim - 1] : 0;
  }
  g->offset_batch = offsets.strides[0];
  if (!varies_by_batch(*g)) return {dims.seq, kNoDim};
  if (g->length != 1) return {dims.seq, dims.batch};
  // In decoding, positions vary only along the batch, so the kernels take that for their sequence.
  g->length = x.sizes[dims.batch];
  g->position_seq = std::exchange(g->position_batch, 0);
  g->offset_seq = std::exchange(g->offset_batch, 0);
  for (TableDesc* table : {&g->angles.cos, &g->angles.sin}) {
    table->seq = std::exchange(table->batch, 0);
  }
  return {dims.batch, kNoDim};
}

TensorDesc describe_tensor(const Tensor& in, const Tensor& out, KernelDims dims) {
  if (out.numel() == 0) return {};
  // Of the dims that share a position, the output's inner one is the heads.
  int head = kNoDim, batch = dims.batch;
  for (int d = 0; d < out.dim - 1; ++d) {
    if (d == dims.seq || d == dims.batch || out.sizes[d] == 1) continue;
    int other = d;
    if (head == kNoDim || out.strides[d] < out.strides[head]) std::swap(head, other);
    if (other != kNoDim) batch = other;
  }
  TensorDesc x{size_at(out, batch),   size_at(out, head),  stride_at(in, batch),
               in.strides[dims.seq],  stride_at(in, head), stride_at(out, batch),
               out.strides[dims.seq], stride_at(out, head)};
  if (batch != dims.batch && x.in_batch == x.heads * x.in_head &&
      x.out_batch == x.heads * x.out_head) {  // the two merge
    x.heads *= std::exchange(x.batch, 1);
    x.in_batch = x.out_batch = 0;
  }
  return x;
}

}  // namespace pe
