// A call of rope, rope_out or rope_backward.
#pragma once

#include "spec_cache.h"
#include "tokens.h"

namespace pe::ops {

// q or k, with all that belongs to it. In backward, `out` is the gradient of `in`.
struct Tensors {
  Tensor in, weight, grad, out, weight_out;
  bool is_in_place = false;
  bool has_weight_per_head() const { return weight && !weight.has_shape({in.width()}); }
};

struct RopeCall {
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

// Of the inputs and options.
void check(const RopeCall& call, const Spec& spec);
// Of the outputs that the caller gave. It notes which are their inputs.
void check_outputs(RopeCall& call);

// For a checked call that has its outputs.
void run(RopeCall& call, CachedSpec& spec, const Device& device);

}  // namespace pe::ops
