#include <algorithm>

#include "rope.h"

// Under each partial sum of a weight's gradient. The tests raise it, so that small calls take the
// many rounds of large ones.
extern "C" {
__attribute__((visibility("default"))) int64_t pe_min_rows_in_sum = 8;
}

namespace pe::ops {
namespace {

// Bounds on the partial sums of a gradient of a weight, or of the frequencies.
constexpr int64_t kMaxPartialFloats = 1 << 22, kMaxChunks = 2048;

// Without a rotation, only the heads need the sequence to be known. Any dim will do, and a long one
// makes the best tiles.
TokenDims token_dims(const RopeCall& call, const Spec& spec, const Tensor& x) {
  if (spec.kind != kNone || call.at->seq_dim) return TokenDims::of_rows(x, call.seq_dim());
  int longest = 0;
  for (int d = 1; d < x.dim - 1; ++d) {
    if (x.sizes[d] > x.sizes[longest]) longest = d;
  }
  return TokenDims(x, x.dim - 1, longest);
}

// The channels that a kernel goes over. In place, a rotation leaves out those that it would copy.
struct Channels {
  Channels(const RopeCall& call, const Spec& spec, const Tensors& x)
      : width(x.in.width()), first_rotated(spec.first_channel(width)) {
    if (call.norm || !x.is_in_place) return;
    skipped = first_rotated;
    width = spec.dim;
    first_rotated = 0;
  }

  int64_t width, first_rotated, skipped = 0;
};

// One launch, for q and k or for one of them. The gradient of a fused projection may have neither.
struct Launch {
  const RopeCall& call;
  CachedSpec& spec;
  const Device& device;
  std::initializer_list<const Tensors*> tensors;
  bool is_second;  // the call has launched q already

  const Tensors& first() const { return tensors.size() ? **tensors.begin() : call.q; }
  bool uses_norm_kernel() const { return call.norm || call.is_backward || call.qkv; }

  // Returns the dims of the tokens, as the kernels take them.
  KernelDims describe(Geometry* g, Buffers* io) const {
    const Tensors& first = this->first();
    const TokenDims dims = token_dims(call, spec, first.in);
    const Channels channels(call, spec, first);
    spec.describe(g, first.in.type, channels.width, channels.first_rotated);
    g->inverse = call.inverse || call.is_backward;
    g->given_out = call.given_out;
    io->freqs = spec.freqs_on(device, first.in);
    if (spec.source != kFromSpec) describe_angles(g, io, call, spec, dims);
    KernelDims found = describe_positions(g, io, spec, *call.at, first.in, dims);
    // A weight, a mean or an angle may go by the true heads, so the batch does not join them.
    if (dims.count == 3 && (uses_norm_kernel() || g->angles.heads > 1)) {
      found.batch = found.seq == dims.seq ? dims.batch : dims.seq;
    }
    return found;
  }

  void rotate() const {
    Geometry g{};
    Buffers io{};
    const KernelDims dims = describe(&g, &io);
    int n = 0;
    for (const Tensors* x : tensors) {
      const int64_t skipped = Channels(call, spec, *x).skipped * element_size(g.type);
      io.out[n] = static_cast<char*>(x->out.mutable_data()) + skipped;
      io.in[n] = static_cast<const char*>(x->in.data()) + skipped;
      g.tensors[n++] = describe_tensor(x->in, x->out, dims);
    }
    device.check(device.backend.encode(g, io, device.stream));
  }

  void norm() const {
    Norm a{};
    const KernelDims dims = describe(&a.g, &a.io);
    if (spec.kind == kNone) a.g.segments[a.g.num_segments++] = {kCopy, 0, a.g.width, 0};
    a.eps = call.eps;
    a.weight_offset = call.weight_offset;
    a.across_heads = call.across_heads;
    a.has_norm = call.norm;
    a.center = call.center;
    a.is_fused = bool(call.qkv);
    a.adds_to_freq_grad = is_second;
    a.freq_grad =
        tensors.size() ? static_cast<float*>(call.frequencies_out.mutable_data()) : nullptr;
    const auto goes_by_head = [&](const Tensors* x) {
      return a.across_heads || a.g.angles.heads > 1 || x->weight.goes_by_head(a.g.width) ||
             x->bias.goes_by_head(a.g.width);
    };
    const bool all_go_by_head = !device.backend.chunks_q_and_k_apart &&
                                std::any_of(tensors.begin(), tensors.end(), goes_by_head);
    const int64_t freq_row = a.freq_grad ? a.g.axes * a.g.angles.pairs : 0;
    Tensor owners[2][3];  // of the partial sums
    int n = 0;
    for (const Tensors* x : tensors) {
      NormTensor& described = a.tensors[n] = describe_norm(*x, dims);
      described.rows_per_chunk = all_go_by_head || goes_by_head(x) ? described.heads : 1;
      if (x->weight.out || x->bias.out || a.freq_grad) {
        described.partial_rows = partial_rows(described, max(a.g.width, freq_row));
      }
      const auto scratch = [&](Tensor* owner, int64_t row) {
        *owner = x->in.new_empty({described.partial_rows, row}, kFloat32);
        return static_cast<float*>(owner->mutable_data());
      };
      if (x->weight.out) described.weight.partials = scratch(&owners[n][0], a.g.width);
      if (x->bias.out) described.bias.partials = scratch(&owners[n][1], a.g.width);
      if (a.freq_grad) described.freq_partials = scratch(&owners[n][2], freq_row);
      ++n;
    }
    n = 0;
    for (const Tensors* x : {&call.q, &call.k, &call.v}) {
      const bool is_unused = call.qkv && call.is_backward && !x->grad;
      if (x->out && (x == &call.v || is_unused)) a.copies[n++] = describe_copy(*x, dims);
    }
    const Backend& backend = device.backend;
    const auto kernel = call.is_backward ? backend.norm_rotate_backward : backend.norm_rotate;
    device.check(kernel(a, device.stream));
  }

  NormTensor describe_norm(const Tensors& x, KernelDims dims) const {
    int head = kNoDim;
    for (int d = 0; d < x.in.dim - 1; ++d) {
      if (d != dims.seq && d != dims.batch) head = d;
    }
    // The order of the work follows the output's strides, even where only the weight has one.
    const Dims in = x.in.strides, grad = x.grad ? x.grad.strides : in;
    const Dims out = x.out ? x.out.strides : x.in.strides_of_empty_like();
    const auto at = [](const Dims& strides, int dim) { return dim < 0 ? 0 : strides[dim]; };
    NormTensor described{size_at(x.in, dims.batch), x.in.sizes[dims.seq], size_at(x.in, head),
                         at(in, dims.batch),        in[dims.seq],         at(in, head),
                         at(out, dims.batch),       out[dims.seq],        at(out, head),
                         at(grad, dims.batch),      grad[dims.seq],       at(grad, head)};
    described.group = &x == &call.q ? call.group() : 0;
    described.out = x.out.mutable_data();
    const bool reads_input = !call.is_backward || call.norm || call.frequencies_out;
    described.in = reads_input ? x.in.data() : nullptr;
    described.grad = x.grad.data();
    described.weight = describe_parameter(x.weight, described.heads, x.in.width());
    described.bias = describe_parameter(x.bias, described.heads, x.in.width());
    return described;
  }

  static NormParameter describe_parameter(const Parameter& given, int64_t heads, int64_t width) {
    NormParameter described{given.in.type, 1, 0, given.in.data(), given.out.mutable_data()};
    if (given.goes_by_head(width)) {
      described.by_head = true;
      described.rows = heads;
      described.stride = given.in.dim == 2 ? given.in.strides[0] : width;
    }
    return described;
  }

  HeadCopy describe_copy(const Tensors& x, KernelDims dims) const {
    const Tensor &from = call.is_backward ? x.grad : x.in, &to = x.out;
    return {to.sizes[dims.batch],
            to.sizes[dims.seq],
            to.sizes[kHeadDim],
            from.strides[dims.batch],
            from.strides[dims.seq],
            from.strides[kHeadDim],
            to.strides[dims.batch],
            to.strides[dims.seq],
            to.strides[kHeadDim],
            &x == &call.q ? call.group() : 0,
            from.data(),
            to.mutable_data()};
  }

  // Room for enough partial sums to keep a device busy.
  static int64_t partial_rows(const NormTensor& x, int64_t width) {
    const int64_t rows_each = x.rows_per_chunk;
    const int64_t worth = x.batch * x.length * x.heads / (rows_each * pe_min_rows_in_sum);
    const int64_t chunks = min(min(worth, kMaxChunks), kMaxPartialFloats / (rows_each * width));
    return max(chunks, 1) * rows_each;
  }
};

// A kernel has one width, and a rotation one length.
bool share_a_launch(const RopeCall& call, const Spec& spec) {
  if (Channels(call, spec, call.q).width != Channels(call, spec, call.k).width) return false;
  if (!call.table_broadcasts()) return true;
  const int seq = token_dims(call, spec, call.q.in).seq;
  return call.q.in.sizes[seq] == call.k.in.sizes[seq];
}

}  // namespace

void run(RopeCall& call, CachedSpec& spec, const Device& device) {
  Tensors &q = call.q, &k = call.k;
  call.at->make_readable(spec);
  for (Tensors* x : {&q, &k, &call.v}) {
    for (Tensor* each : {&x->in, &x->weight.in, &x->bias.in, &x->grad}) each->make_channels_dense();
    for (const Tensor* each : {&x->weight.out, &x->bias.out}) {
      if (*each && x->in.numel() == 0) each->zero();
    }
  }
  const auto has_work = [&](const Tensors& x) {
    return x.in && x.in.numel() != 0 && (x.grad || !call.is_backward);
  };
  const bool has_q = has_work(q), has_k = has_work(k);
  if (!has_q && !has_k && call.frequencies_out) call.frequencies_out.zero();
  if (!has_q && !has_k && !has_work(call.v)) return;
  if (call.frequencies) call.frequency_tables = convert_frequencies(call, spec, device);
  const auto launch = [&](std::initializer_list<const Tensors*> tensors, bool is_second) {
    const Launch one{call, spec, device, tensors, is_second};
    one.uses_norm_kernel() ? one.norm() : one.rotate();
  };
  if (has_q && has_k && share_a_launch(call, spec)) return launch({&q, &k}, false);
  if (!has_q && !has_k) return launch({}, false);
  if (has_q) launch({&q}, false);
  if (has_k) launch({&k}, has_q);
}

}  // namespace pe::ops
