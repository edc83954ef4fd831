// A call of rope, rope_out or rope_backward.
#pragma once

#include "spec_cache.h"
#include "tokens.h"

namespace pe::ops {

constexpr int64_t kMaxNormChannels = 16384;  // under one mean, or beside learned frequencies

// q or k, with all that belongs to it. In backward, `out` is the gradient of `in`.
struct Tensors {
  Tensor in, weight, grad, out, weight_out;
  bool is_in_place = false;
  bool has_weight_per_head() const { return weight && !weight.has_shape({in.width()}); }
};

struct RopeCall {
  Tensors q, k;
  Tensor frequencies, cos, sin;
  Tensor frequency_tables, frequencies_out;  // the last is their gradient
  std::optional<PositionArguments> at;
  bool norm = true, across_heads = false, inverse = false, given_out = false;
  double eps = 0, weight_offset = 0;

  void take_inputs(Stack* stack) {
    q.in = stack->tensor("q");
    k.in = stack->optional_tensor("k");
    q.weight = stack->optional_tensor("q_weight");
    k.weight = stack->optional_tensor("k_weight");
    frequencies = stack->optional_tensor("frequencies");
    cos = stack->optional_tensor("cos");
    sin = stack->optional_tensor("sin");
  }

  void take_norm_options(Stack* stack) {
    eps = stack->real();
    weight_offset = stack->real();
    across_heads = stack->flag();
    norm = stack->flag();
    if (!norm) q.in.name = "x";
  }

  // The arguments of `rope`.
  void take_forward(Stack* stack) {
    take_inputs(stack);
    at.emplace(stack);
    take_norm_options(stack);
    inverse = stack->flag();
  }

  bool table_broadcasts() const { return cos && cos.dim == q.in.dim; }
  // The caller's. Such a table needs none, and then it is the last dim along which the table
  // varies.
  std::optional<int64_t> seq_dim() const;
  // Whether q is (tokens, heads, channels).
  bool is_packed(const Spec& spec, const TokenDims& dims) const {
    return q.in.dim == 3 && dims.seq == 0 && !at->are_per_row(spec, dims);
  }
};

// Of the inputs and options.
void check(const RopeCall& call, const Spec& spec);
// Of the outputs that the caller gave. It notes which are their inputs.
void check_outputs(RopeCall& call);

// That the spec's source is given, and then that it fits the inputs.
void check_sources(const RopeCall& call, const Spec& spec);
void check_angles(const RopeCall& call, const Spec& spec, const TokenDims& dims);
// The frequency tables of learned frequencies.
Tensor convert_frequencies(const RopeCall& call, const Spec& spec, const Device& device);
// For a spec whose source is a tensor.
void describe_angles(Geometry* g, Buffers* io, const RopeCall& call, const Spec& spec,
                     const TokenDims& dims);

// For a checked call that has its outputs.
void run(RopeCall& call, CachedSpec& spec, const Device& device);

}  // namespace pe::ops
