// The rotation of q and k, with or without their norm: rope, rope_out and rope_backward.

#include "rope.h"

#include "huge_pages.h"
#include "ops.h"

namespace pe::ops {

void rope(StableIValue* values) {
  Stack stack(values);
  RopeCall call;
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
  RopeCall call;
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
  check_outputs(call);
  run(call, *spec, Device(q.in));
}

void rope_backward(StableIValue* values) {
  Stack stack(values);
  RopeCall call;
  Tensors &q = call.q, &k = call.k;
  call.take_inputs(&stack);
  q.grad = stack.tensor("q_grad");
  k.grad = stack.optional_tensor("k_grad");
  call.at.emplace(&stack);
  call.take_norm_options(&stack);
  const auto mask = stack.flags<5>();  // for q, k, q_weight, k_weight and frequencies

  const auto spec = find_spec(call.at->spec.view());
  check(call, *spec);
  if (!call.norm && !call.frequencies) refuse("norm must be True without frequencies, got False");
  if (mask.size != 5) refuse("output_mask must have 5 entries, got " + std::to_string(mask.size));
  const bool wants_frequencies = mask.entries[4];
  const Device device(q.in);
  for (int n = 0; n < 2; ++n) {
    Tensors& x = n ? k : q;
    const bool wants_input = mask.entries[n], wants_weight = mask.entries[2 + n];
    if (bool(x.in) != bool(x.grad)) refuse("k_grad must be given exactly when k is");
    if ((x.in && !(wants_input || wants_weight || wants_frequencies)) || (wants_input && !x.in) ||
        (wants_weight && !x.weight) || (wants_frequencies && !call.frequencies)) {
      refuse("output_mask must ask for a gradient that each input has a part in, and for no other");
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
  if (wants_frequencies) {
    const Tensor& given = call.frequencies;
    call.frequencies_out = q.in.new_empty(given.dim, given.sizes, kRowMajor, given.dtype);
  }
  const HugePages for_q(q.out), for_k(k.out);
  run(call, *spec, device);
  for (Tensor* each : {&q.out, &k.out, &q.weight_out, &k.weight_out, &call.frequencies_out}) {
    *values++ = release_optional(*each);
  }
}

}  // namespace pe::ops
