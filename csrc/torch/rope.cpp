// The rotation of q and k, with or without their norm: rope, rope_out and rope_backward.

#include <cmath>

#include "huge_pages.h"
#include "ops.h"
#include "overlap.h"
#include "spec_cache.h"
#include "tokens.h"

// Under each partial sum of a weight's gradient. The tests raise it, so that small calls take the
// many rounds of large ones.
extern "C" {
__attribute__((visibility("default"))) int64_t pe_min_rows_in_sum = 8;
}

namespace pe::ops {
namespace {

constexpr int64_t kMaxNormChannels = 16384;  // under one mean

// Bounds on the partial sums of a weight's gradient.
constexpr int64_t kMaxPartialFloats = 1 << 22, kMaxChunks = 2048;

// q or k, with all that belongs to it. In backward, `out` is the gradient of `in`.
struct Tensors {
  Tensor in, weight, grad, out, weight_out;
  bool is_in_place = false;
  bool has_weight_per_head() const { return weight && !weight.has_shape({in.width()}); }
};

struct Call {
  Tensors q, k;
  std::optional<PositionArguments> at;
  bool norm = true, across_heads = false, inverse = false, given_out = false;
  double eps = 0, weight_offset = 0;

  void take_inputs(Stack* stack) {
    q.in = stack->tensor("q");
    k.in = stack->optional_tensor("k");
    q.weight = stack->optional_tensor("q_weight");
    k.weight = stack->optional_tensor("k_weight");
  }

  void take_norm_options(Stack* stack) {
    eps = stack->real();
    weight_offset = stack->real();
    across_heads = stack->flag();
  }

  // The arguments of `rope`.
  void take_forward(Stack* stack) {
    take_inputs(stack);
    at.emplace(stack);
    take_norm_options(stack);
    norm = stack->flag();
    inverse = stack->flag();
    if (!norm) q.in.name = "x";
  }
};

// Checks

// Without a rotation, only the heads need the sequence to be known. Any dim will do, and a long one
// makes the best tiles.
TokenDims token_dims(const Call& call, const Spec& spec, const Tensor& x) {
  if (spec.kind != kNone || call.at->seq_dim) return TokenDims::of_rows(x, call.at->seq_dim);
  int longest = 0;
  for (int d = 1; d < x.dim - 1; ++d) {
    if (x.sizes[d] > x.sizes[longest]) longest = d;
  }
  return TokenDims(x, x.dim - 1, longest);
}

void check_k(const Call& call, const Spec& spec, const TokenDims& dims) {
  const Tensor &q = call.q.in, &k = call.k.in;
  k.check(q);
  k.require(k.dtype == q.dtype && k.dim == q.dim, "have the dtype and rank of q");
  k.require(spec.start || k.width() == q.width(), "have the channels of q");
  if (spec.kind == kNone) return;
  spec.check_width(k);
  // In packed (tokens, heads, channels) input, the would-be batch dim holds the heads.
  const bool is_packed = q.dim == 3 && dims.seq == 0 && !call.at->are_per_row(spec, dims);
  k.require(k.sizes[dims.seq] == q.sizes[dims.seq] &&
                (is_packed || size_at(k, dims.batch) == size_at(q, dims.batch)),
            "have the batch and length of q");
}

void check_norm(const Call& call, const Tensors& x, const TokenDims& dims) {
  const bool has_heads = x.in.dim == 4 && call.at->seq_dim;
  x.in.require(has_heads || !call.across_heads, "have four dims and a seq_dim, for across_heads");
  const int64_t width = x.in.width(), heads = size_at(x.in, dims.head);
  x.in.require(width * (call.across_heads ? heads : 1) <= kMaxNormChannels,
               "have at most 16384 channels under one mean");
  if (!x.weight) return;
  x.weight.check(x.in);
  x.weight.require(is_kernel_float(x.weight.type), "be float32, bfloat16 or float16");
  const bool fits_heads = x.weight.has_shape({heads, width}) || x.weight.has_shape({heads * width});
  x.weight.require(!x.has_weight_per_head() || (has_heads && fits_heads),
                   "have an entry for each channel, or for each head and channel");
}

// Of the inputs and options.
void check(const Call& call, const Spec& spec) {
  const Tensor& q = call.q.in;
  q.check(q);
  q.require(is_kernel_float(q.type), "be float32, bfloat16 or float16");
  if (spec.kind != kRotary && !(call.norm && spec.kind == kNone)) {
    refuse("spec must be a rotation, or with a norm none");
  }
  const bool has_seq = spec.kind != kNone || call.at->seq_dim;
  const TokenDims dims = TokenDims::of_rows(q, has_seq ? call.at->seq_dim : -2);
  spec.check_width(q);
  call.at->check(spec, q, dims);
  if (call.k.in) {
    check_k(call, spec, dims);
  } else if (call.k.weight) {
    call.k.weight.refuse("be None without k");
  }
  if (!call.norm) {
    if (call.q.weight || call.k.weight || call.across_heads) {
      refuse("norm must be True with a weight or across_heads, got False");
    }
    return;
  }
  if (call.inverse) refuse("inverse must be False with a norm, got True");
  if (!(std::isfinite(call.eps) && call.eps >= 0 && std::isfinite(call.weight_offset))) {
    refuse("eps must be finite and at least 0, and weight_offset finite, got " +
           std::to_string(call.eps) + " and " + std::to_string(call.weight_offset));
  }
  check_norm(call, call.q, dims);
  if (call.k.in) check_norm(call, call.k, dims);
}

void check_out(const Tensors& x) {
  x.out.check(x.in);
  x.out.require(x.out.dtype == x.in.dtype && x.out.has_shape_of(x.in),
                "have its input's dtype and shape");
  if (x.out.numel() == 0) return;
  x.out.require(x.out.has_dense_channels(), "have a last stride of 1");
  x.out.require(!overlaps_itself(x.out), "have memory of its own for each element");
  x.out.mutable_data();  // gives a lazy clone memory of its own, before addresses are compared
}

void check_overlap(const Call& call, Tensors& x) {
  x.is_in_place = x.out.data() == x.in.data() && x.out.strides == x.in.strides;
  const Tensors &q = call.q, &k = call.k;
  for (const Tensor* other :
       {&k.out, &q.in, &k.in, &q.weight, &k.weight, &call.at->positions, &call.at->offsets}) {
    if (other == &x.out || (other == &x.in && x.is_in_place) || !overlaps(x.out, *other)) continue;
    refuse(std::string(x.out.name) + " must be " + x.in.name +
           " itself or overlap no other argument, got one that overlaps " + other->name);
  }
}

// Launches

// The channels that a kernel goes over. In place, a rotation leaves out those that it would copy.
struct Channels {
  Channels(const Call& call, const Spec& spec, const Tensors& x)
      : width(x.in.width()), first_rotated(spec.first_channel(width)) {
    if (call.norm || !x.is_in_place) return;
    skipped = first_rotated;
    width = spec.dim;
    first_rotated = 0;
  }

  int64_t width, first_rotated, skipped = 0;
};

// One launch, for q and k or for one of them.
struct Launch {
  const Call& call;
  CachedSpec& spec;
  const Device& device;
  std::initializer_list<const Tensors*> tensors;

  // Returns the dims of the tokens, as the kernels take them.
  KernelDims describe(Geometry* g, Buffers* io, const TokenDims& dims) const {
    const Tensors& first = **tensors.begin();
    const Channels channels(call, spec, first);
    spec.describe(g, first.in.type, channels.width, channels.first_rotated);
    g->inverse = call.inverse || first.grad;
    g->given_out = call.given_out;
    io->freqs = spec.freqs_on(device);
    return describe_positions(g, io, spec, *call.at, first.in, dims);
  }

  void rotate() const {
    Geometry g{};
    Buffers io{};
    const KernelDims dims = describe(&g, &io, token_dims(call, spec, (*tensors.begin())->in));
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
    const TokenDims tokens = token_dims(call, spec, (*tensors.begin())->in);
    KernelDims dims = describe(&a.g, &a.io, tokens);
    if (spec.kind == kNone) a.g.segments[a.g.num_segments++] = {kCopy, 0, a.g.width, 0};
    // A weight or a mean may go by the true heads, so the batch does not join them.
    if (tokens.count == 3) dims.batch = dims.seq == tokens.seq ? tokens.batch : tokens.seq;
    a.eps = call.eps;
    a.weight_offset = call.weight_offset;
    a.across_heads = call.across_heads;
    a.tensors[1].weight_rows = 1;
    Tensor partials[2];
    int n = 0;
    for (const Tensors* x : tensors) {
      NormTensor& described = a.tensors[n] = describe_norm(*x, dims);
      if (x->weight_out) {
        described.partial_rows = partial_rows(described, a.g.width);
        partials[n] = x->in.new_empty({described.partial_rows, a.g.width}, kFloat32);
        described.partials = static_cast<float*>(partials[n].mutable_data());
      }
      ++n;
    }
    const Backend& backend = device.backend;
    const auto kernel = a.tensors[0].grad ? backend.norm_rotate_backward : backend.norm_rotate;
    device.check(kernel(a, device.stream));
  }

  static NormTensor describe_norm(const Tensors& x, KernelDims dims) {
    int head = kNoDim;
    for (int d = 0; d < x.in.dim - 1; ++d) {
      if (d != dims.seq && d != dims.batch) head = d;
    }
    // The order of the work follows the output's strides, even where only the weight has one.
    const Dims in = x.in.strides, grad = x.grad ? x.grad.strides : in;
    const Dims out = x.out ? x.out.strides : x.in.strides_of_empty_like();
    const auto at = [](const Dims& strides, int dim) { return dim < 0 ? 0 : strides[dim]; };
    NormTensor described{size_at(x.in, dims.batch),
                         x.in.sizes[dims.seq],
                         size_at(x.in, head),
                         1,
                         0,
                         at(in, dims.batch),
                         in[dims.seq],
                         at(in, head),
                         at(out, dims.batch),
                         out[dims.seq],
                         at(out, head),
                         at(grad, dims.batch),
                         grad[dims.seq],
                         at(grad, head)};
    if (x.has_weight_per_head()) {
      described.weight_rows = described.heads;
      described.weight_stride = x.weight.dim == 2 ? x.weight.strides[0] : x.in.width();
    }
    described.out = x.out.mutable_data();
    described.in = x.in.data();
    described.weight = x.weight.data();
    described.grad = x.grad.data();
    described.weight_out = x.weight_out.mutable_data();
    described.weight_type = x.weight.type;
    return described;
  }

  // Room for enough partial sums to keep a device busy.
  int64_t partial_rows(const NormTensor& x, int64_t width) const {
    const int64_t rows_each = call.across_heads ? x.heads : x.weight_rows;
    const int64_t worth = x.batch * x.length * x.heads / (rows_each * pe_min_rows_in_sum);
    const int64_t chunks = min(min(worth, kMaxChunks), kMaxPartialFloats / (rows_each * width));
    return max(chunks, 1) * rows_each;
  }
};

// For a checked call that has its outputs.
void run(Call& call, CachedSpec& spec, const Device& device) {
  Tensors &q = call.q, &k = call.k;
  call.at->make_readable(spec);
  for (Tensors* x : {&q, &k}) {
    for (Tensor* each : {&x->in, &x->weight, &x->grad}) each->make_channels_dense();
    if (x->weight_out && x->in.numel() == 0) x->weight_out.zero();
  }
  const auto launch = [&](std::initializer_list<const Tensors*> tensors) {
    const Launch one{call, spec, device, tensors};
    call.norm ? one.norm() : one.rotate();
  };
  const bool has_q = q.in.numel() != 0, has_k = k.in && k.in.numel() != 0;
  // A kernel has one width.
  if (has_q && has_k && Channels(call, spec, q).width == Channels(call, spec, k).width) {
    return launch({&q, &k});
  }
  if (has_q) launch({&q});
  if (has_k) launch({&k});
}

}  // namespace

void rope(StableIValue* values) {
  Stack stack(values);
  Call call;
  call.take_forward(&stack);

  const auto spec = find_spec(call.at->spec.view());
  check(call, *spec);
  const Device device(call.q.in);
  call.q.out = call.q.in.empty_like();
  if (call.k.in) call.k.out = call.k.in.empty_like();
  const HugePages for_q(call.q.out), for_k(call.k.out);
  run(call, *spec, device);
  values[0] = call.q.out.release();
  values[1] = release_optional(call.k.out);
}

void rope_out(StableIValue* values) {
  Stack stack(values);
  Call call;
  call.take_forward(&stack);
  auto outs = stack.tensors<2>("out");

  Tensors &q = call.q, &k = call.k;
  if (outs.size != (k.in ? 2 : 1)) {
    refuse("out must hold a tensor for each input, got " + std::to_string(outs.size));
  }
  q.out = std::move(outs.entries[0]);
  k.out = std::move(outs.entries[1]);
  if (k.in) {
    q.out.name = "out[0]";
    k.out.name = "out[1]";
  }
  call.given_out = true;
  const auto spec = find_spec(call.at->spec.view());
  check(call, *spec);
  check_out(q);
  if (k.in) check_out(k);
  check_overlap(call, q);
  if (k.in) check_overlap(call, k);
  run(call, *spec, Device(q.in));
}

void rope_backward(StableIValue* values) {
  Stack stack(values);
  Call call;
  Tensors &q = call.q, &k = call.k;
  call.take_inputs(&stack);
  q.grad = stack.tensor("q_grad");
  k.grad = stack.optional_tensor("k_grad");
  call.at.emplace(&stack);
  call.take_norm_options(&stack);
  const auto mask = stack.flags<4>();  // for q, k, q_weight and k_weight

  const auto spec = find_spec(call.at->spec.view());
  check(call, *spec);
  if (mask.size != 4) refuse("output_mask must have 4 entries, got " + std::to_string(mask.size));
  const Device device(q.in);
  for (int n = 0; n < 2; ++n) {
    Tensors& x = n ? k : q;
    const bool wants_input = mask.entries[n], wants_weight = mask.entries[2 + n];
    if (bool(x.in) != bool(x.grad)) refuse("k_grad must be given exactly when k is");
    if (bool(x.in) != (wants_input || wants_weight) || (wants_weight && !x.weight)) {
      refuse("output_mask must ask for a gradient of each input or its weight, and for no other");
    }
    if (!x.in) continue;
    x.grad.check(x.in);
    x.grad.require(x.grad.dtype == x.in.dtype && x.grad.has_shape_of(x.in),
                   "have the dtype and shape of its input");
    if (wants_input) x.out = x.in.empty_like();
    if (wants_weight) {
      x.weight_out = x.in.new_empty(x.weight.dim, x.weight.sizes, kRowMajor, x.weight.dtype);
    }
  }
  const HugePages for_q(q.out), for_k(k.out);
  run(call, *spec, device);
  for (Tensor* each : {&q.out, &k.out, &q.weight_out, &k.weight_out}) {
    *values++ = release_optional(*each);
  }
}

}  // namespace pe::ops
