#include <cmath>

#include "overlap.h"
#include "rope.h"

namespace pe::ops {
namespace {

void check_k(const RopeCall& call, const Spec& spec, const TokenDims& dims) {
  const Tensor &q = call.q.in, &k = call.k.in;
  k.check(q);
  k.require(k.dtype == q.dtype && k.dim == q.dim, "have the dtype and rank of q");
  k.require(spec.start || k.width() == q.width(), "have the channels of q");
  if (spec.kind == kNone) return;
  spec.check_width(k);
  if (call.table_broadcasts() && !call.at->seq_dim) return;
  const bool is_packed = call.is_packed(spec, dims);  // then the would-be batch dim holds the heads
  k.require(k.sizes[dims.seq] == q.sizes[dims.seq] &&
                (is_packed || size_at(k, dims.batch) == size_at(q, dims.batch)),
            "have the batch and length of q");
}

void check_norm(const RopeCall& call, const Tensors& x, const TokenDims& dims) {
  const bool has_heads = x.in.dim == 4 && call.at->seq_dim;
  x.in.require(has_heads || !call.across_heads, "have four dims and a seq_dim, for across_heads");
  const int64_t width = x.in.width(), heads = size_at(x.in, dims.head);
  x.in.require(width * (call.across_heads ? heads : 1) <= kMaxNormChannels,
               "have at most 16384 channels under one mean");
  for (const Parameter* each : {&x.weight, &x.bias}) {
    const Tensor& given = each->in;
    if (!given) continue;
    given.check(x.in);
    given.require(is_kernel_float(given.type), "be float32, bfloat16 or float16");
    const bool fits_heads = given.has_shape({heads, width}) || given.has_shape({heads * width});
    given.require(!each->goes_by_head(width) || (has_heads && fits_heads),
                  "have an entry for each channel, or for each head and channel");
  }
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

void check_overlap(const RopeCall& call, Tensors& x) {
  x.is_in_place = !call.qkv && x.out.data() == x.in.data() && x.out.strides == x.in.strides;
  const Tensors &q = call.q, &k = call.k;
  for (const Tensor* other :
       {&k.out, &call.v.out, call.qkv ? &call.qkv : &q.in, &k.in, &q.weight.in, &k.weight.in,
        &q.bias.in, &k.bias.in, &call.at->positions, &call.at->offsets, &call.frequencies,
        &call.cos, &call.sin}) {
    if (other == &x.out || (other == &x.in && x.is_in_place) || !overlaps(x.out, *other)) continue;
    refuse(std::string(x.out.name) + " must be " + x.in.name +
           " itself or overlap no other argument, got one that overlaps " + other->name);
  }
}

}  // namespace

void check(RopeCall& call, const Spec& spec) {
  const Tensor& q = call.q.in;
  q.check(q);
  q.require(is_kernel_float(q.type), "be float32, bfloat16 or float16");
  if (call.key_heads) call.split();
  if (call.grouped && !call.qkv) refuse("grouped must be False without key_heads, got True");
  if (spec.kind != kRotary && !((call.norm || call.qkv) && spec.kind == kNone)) {
    refuse("spec must be a rotation, or with a norm or key_heads none");
  }
  check_sources(call, spec);
  const bool has_seq = spec.kind != kNone || call.at->seq_dim;
  const TokenDims dims = TokenDims::of_rows(q, has_seq ? call.seq_dim() : -2);
  spec.check_width(q);
  call.at->check(spec, q, dims);
  if (call.k.in) {
    check_k(call, spec, dims);
  } else if (call.k.weight.in || call.k.bias.in) {
    refuse("k_weight and k_bias must be None without k, got a tensor");
  }
  check_angles(call, spec, dims);
  if (!call.norm) {
    if (call.q.weight.in || call.k.weight.in || call.q.bias.in || call.k.bias.in ||
        call.across_heads || call.center) {
      refuse("norm must be True with a weight, a bias, center or across_heads, got False");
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

void check_outputs(RopeCall& call) {
  for (const Tensors* x : {&call.q, &call.k, &call.v}) {
    if (x->in) check_out(*x);
  }
  for (Tensors* x : {&call.q, &call.k, &call.v}) {
    if (x->in) check_overlap(call, *x);
  }
}

}  // namespace pe::ops
