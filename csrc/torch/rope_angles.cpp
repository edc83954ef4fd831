// The angles of a rotation that come as tensors: a table, or learned frequencies.

#include "rope.h"

namespace pe::ops {
namespace {

// Of a table, the dim that stands for a dim of the input, or kNoDim.
int table_dim(const RopeCall& call, const TokenDims& dims, int dim) {
  if (dim == kNoDim || call.table_broadcasts()) return dim;
  if (call.cos.dim == 2) return dim == dims.seq ? 0 : kNoDim;
  if (dim == dims.head) return kNoDim;
  return dim != 0;  // batch and sequence, in the input's order
}

void check_table(const RopeCall& call, const Spec& spec, const TokenDims& dims) {
  const Tensor &cos = call.cos, &sin = call.sin;
  for (const Tensor* each : {&cos, &sin}) {
    each->require(is_kernel_float(each->type) || each->type == kFloat64, "hold real numbers");
  }
  sin.require(sin.has_shape_of(cos), "have the shape of cos");
  cos.require(cos.dim >= 2 && cos.dim <= call.q.in.dim &&
                  (cos.width() == spec.dim || cos.width() == spec.dim / 2),
              "be over tokens, and then have an entry for each channel or pair that rotates");
  if (call.at->positions || call.at->offsets || call.at->offset) {
    refuse("positions must be None and offset 0 with a table");
  }
  for (const Tensor* x : {&call.q.in, &call.k.in}) {
    for (int d = 0; *x && d < dims.count; ++d) {
      const int own = table_dim(call, dims, d);
      const bool may_be_one = d != dims.seq || call.table_broadcasts();
      if (own == kNoDim || cos.sizes[own] == x->sizes[d] || (may_be_one && cos.sizes[own] == 1)) {
        continue;
      }
      cos.refuse("fit " + std::string(x->name) + " of shape " + x->shape());
    }
  }
}

// In packed (tokens, heads, channels) input, the would-be batch dim holds the heads.
int head_dim(const RopeCall& call, const Spec& spec, const TokenDims& dims) {
  return call.is_packed(spec, dims) ? dims.batch : dims.head;
}

int64_t heads_of(const Tensor& frequencies) {
  return frequencies.dim > 1 ? frequencies.sizes[frequencies.dim - 2] : 1;
}

void check_frequencies(const RopeCall& call, const Spec& spec, const TokenDims& dims) {
  const Tensor& frequencies = call.frequencies;
  frequencies.require(frequencies.type == kFloat32, "be float32");
  const bool fits_axes = spec.num_axes
                             ? frequencies.dim == 3 && frequencies.sizes[0] == spec.num_axes
                             : frequencies.dim == 1 || frequencies.dim == 2;
  frequencies.require(fits_axes && frequencies.width() == spec.dim / 2,
                      "be over any axes and heads, and then have an entry for each pair");
  const int64_t heads = heads_of(frequencies);
  const int head = head_dim(call, spec, dims);
  for (const Tensor* x : {&call.q.in, &call.k.in}) {
    if (!*x) continue;
    x->require(x->width() <= kMaxNormChannels, "have at most 16384 channels");
    if (heads == 1) continue;
    x->require(head != kNoDim && (heads ? x->sizes[head] % heads : x->sizes[head]) == 0,
               "have a dim of heads that those of frequencies divide");
  }
}

TableDesc describe_table(const RopeCall& call, const TokenDims& dims, const Tensor& table) {
  const auto stride = [&](int dim) { return stride_at(table, table_dim(call, dims, dim)); };
  return {table.type, stride(dims.batch), stride(dims.seq), stride(dims.head),
          table.strides[table.dim - 1]};
}

}  // namespace

std::optional<int64_t> RopeCall::seq_dim() const {
  if (at->seq_dim || !table_broadcasts()) return at->seq_dim;
  int last = 0;
  for (int d = 1; d < cos.dim - 1; ++d) {
    if (cos.sizes[d] != 1) last = d;
  }
  return last;
}

void check_sources(const RopeCall& call, const Spec& spec) {
  if (bool(call.cos) != (spec.source == kFromTable) || bool(call.sin) != bool(call.cos) ||
      bool(call.frequencies) != (spec.source == kFromFrequencies)) {
    refuse("cos and sin, or frequencies, must be given exactly when spec names them as its source");
  }
  for (const Tensor* each : {&call.cos, &call.sin, &call.frequencies}) each->check(call.q.in);
}

void check_angles(const RopeCall& call, const Spec& spec, const TokenDims& dims) {
  if (call.cos) check_table(call, spec, dims);
  if (call.frequencies) check_frequencies(call, spec, dims);
}

Tensor convert_frequencies(const RopeCall& call, const Spec& spec, const Device& device) {
  const Tensor& given = call.frequencies;
  Frequencies a{max(spec.num_axes, 1), heads_of(given), given.width(), spec.num_freqs};
  a.axis_stride = stride_at(given, given.dim - 3);
  a.head_stride = stride_at(given, given.dim - 2);
  a.pair_stride = given.strides[given.dim - 1];
  a.gain = spec.gain;
  a.in = static_cast<const float*>(given.data());
  Tensor tables = given.new_empty({a.heads, a.axes, kNumFields, a.num_freqs}, kInt32);
  a.out = static_cast<uint32_t*>(tables.mutable_data());
  device.check(device.backend.convert_frequencies(a, device.stream));
  return tables;
}

void describe_angles(Geometry* g, Buffers* io, const RopeCall& call, const Spec& spec,
                     const TokenDims& dims) {
  Angles& angles = g->angles;
  angles.source = spec.source;
  angles.pairs = spec.dim / 2;
  angles.pairing = spec.segments[0].pairing;
  if (call.frequencies) {
    angles.heads = heads_of(call.frequencies);
    io->freqs = static_cast<const uint32_t*>(call.frequency_tables.data());
    return;
  }
  angles.per_channel = call.cos.width() == spec.dim;
  angles.cos = describe_table(call, dims, call.cos);
  angles.sin = describe_table(call, dims, call.sin);
  if (angles.cos.head || angles.sin.head) angles.heads = call.cos.sizes[dims.head];
  io->cos = call.cos.data();
  io->sin = call.sin.data();
}

}  // namespace pe::ops
