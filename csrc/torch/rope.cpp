// The rotation of q and k, with or without their norm: rope, rope_out and rope_backward.

#include "rope.h"

#include "huge_pages.h"
#include "ops.h"

namespace pe::ops {
namespace {

// The order of output_mask and of the results of rope_backward, which is GRADIENTS in Python: q, k,
// q_weight, k_weight, q_bias, k_bias and frequencies. So k's entry follows each of the first three.
enum Gradient { kOfInput = 0, kOfWeight = 2, kOfBias = 4, kOfFrequencies = 6, kNumGradients };

Tensor new_gradient(const Tensor& x) { return x.new_empty(x.dim, x.sizes, kRowMajor, x.dtype); }

void check_mask(const RopeCall& call, const bool* mask) {
  bool fits = !mask[kOfFrequencies] || call.frequencies;
  for (int n = 0; n < 2; ++n) {
    const Tensors& x = n ? call.k : call.q;
    const bool wants_input = mask[call.qkv ? kOfInput : kOfInput + n];
    const bool wants_weight = mask[kOfWeight + n], wants_bias = mask[kOfBias + n];
    if (!call.qkv && bool(x.in) != bool(x.grad)) {
      refuse("q_grad must be given, and k_grad exactly when k is");
    }
    fits = fits && (!wants_weight || (x.weight.in && x.grad)) &&
           (!wants_bias || (x.bias.in && x.grad)) &&
           (!x.grad || wants_input || wants_weight || wants_bias || mask[kOfFrequencies]);
  }
  if (call.v.grad && !call.qkv) call.v.grad.refuse("be None without key_heads");
  if (!call.q.grad && !call.k.grad && !call.v.grad) refuse("a gradient must be given, got none");
  const bool has_k = call.k.in && !call.qkv;
  if (!fits || (mask[kOfInput + 1] && !has_k) || (call.v.grad && !mask[kOfInput])) {
    refuse("output_mask must ask for a gradient that each input has a part in, and for no other");
  }
}

}  // namespace

void rope(StableIValue* values, GpuKernels kernels) {
  Stack stack(values);
  RopeCall call;
  call.take_forward(&stack);

  const auto spec = find_spec(call.at->spec.view());
  check(call, *spec);
  const Device device(call.q.in, kernels);
  call.q.out = call.new_output(call.q.in);
  if (call.k.in) call.k.out = call.new_output(call.k.in);
  const HugePages for_q(call.q.out), for_k(call.k.out);
  run(call, *spec, device);
  values[0] = call.q.out.release();
  values[1] = release_optional(call.k.out);
}

void rope_out(StableIValue* values, GpuKernels kernels) {
  Stack stack(values);
  RopeCall call;
  call.take_forward(&stack);
  const bool out_is_new = stack.flag();
  auto outs = stack.tensors<3>("out");

  Tensors &q = call.q, &k = call.k, &v = call.v;
  const auto spec = find_spec(call.at->spec.view());
  check(call, *spec);
  if (outs.size != size_t{1} + bool(k.in) + bool(v.in)) {
    refuse("out must hold a tensor for each input, got " + std::to_string(outs.size));
  }
  q.out = std::move(outs.entries[0]);
  k.out = std::move(outs.entries[1]);
  v.out = std::move(outs.entries[2]);
  if (k.in) {
    q.out.name = "out[0]";
    k.out.name = "out[1]";
    v.out.name = "out[2]";
  }
  check_outputs(call);
  call.given_out = !out_is_new;
  if (call.given_out) return run(call, *spec, Device(q.in, kernels));
  const HugePages for_q(q.out), for_k(k.out), for_v(v.out);
  run(call, *spec, Device(q.in, kernels));
}

void rope_backward(StableIValue* values, GpuKernels kernels) {
  Stack stack(values);
  RopeCall call;
  Tensors &q = call.q, &k = call.k, &v = call.v;
  call.take_inputs(&stack);
  q.grad = stack.optional_tensor("q_grad");
  k.grad = stack.optional_tensor("k_grad");
  v.grad = stack.optional_tensor("v_grad");
  call.take_options(&stack);
  const auto [mask, mask_size] = stack.flags<kNumGradients>();
  call.is_backward = true;

  const auto spec = find_spec(call.at->spec.view());
  check(call, *spec);
  if (!call.norm && !call.frequencies && !call.qkv) {
    refuse("norm must be True without frequencies or key_heads, got False");
  }
  if (mask_size != kNumGradients) {
    refuse("output_mask must have 7 entries, got " + std::to_string(mask_size));
  }
  check_mask(call, mask);
  for (const Tensors* x : {&q, &k, &v}) {
    if (!x->grad) continue;
    x->grad.check(x->in);
    x->grad.require(x->grad.dtype == x->in.dtype && x->grad.has_shape_of(x->in),
                    "have the dtype and shape of its output");
  }

  const Device device(q.in, kernels);
  Tensor of_qkv, none;
  if (mask[kOfInput]) (call.qkv ? of_qkv : q.out) = (call.qkv ? call.qkv : q.in).empty_like();
  if (mask[kOfInput + 1]) k.out = k.in.empty_like();
  const HugePages for_qkv(of_qkv), for_q(q.out), for_k(k.out);
  if (of_qkv) {
    q.out = call.view_of(kQueries, of_qkv);
    k.out = call.view_of(kKeys, of_qkv);
    v.out = call.view_of(kValues, of_qkv);
  }
  for (int n = 0; n < 2; ++n) {
    Tensors& x = n ? k : q;
    if (mask[kOfWeight + n]) x.weight.out = new_gradient(x.weight.in);
    if (mask[kOfBias + n]) x.bias.out = new_gradient(x.bias.in);
  }
  if (mask[kOfFrequencies]) call.frequencies_out = new_gradient(call.frequencies);
  run(call, *spec, device);
  for (Tensor* each : {call.qkv ? &of_qkv : &q.out, call.qkv ? &none : &k.out, &q.weight.out,
                       &k.weight.out, &q.bias.out, &k.bias.out, &call.frequencies_out}) {
    *values++ = release_optional(*each);
  }
}

}  // namespace pe::ops
