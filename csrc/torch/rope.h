// A call of rope, rope_out or rope_backward.
#pragma once

#include "spec_cache.h"
#include "tokens.h"

namespace pe::ops {

// Under one mean, in a head of a fused projection, or beside learned frequencies.
constexpr int64_t kMaxNormChannels = 16384;
constexpr int kHeadDim = 2;  // of a fused projection

// A weight or a bias, and in backward its gradient.
struct Parameter {
  Tensor in, out;
  bool goes_by_head(int64_t width) const { return in && !in.has_shape({width}); }
};

// q, k or v, with all that belongs to it. In backward, `out` is the gradient of `in`.
struct Tensors {
  Tensor in, grad, out;
  Parameter weight, bias;
  bool is_in_place = false;
};

enum Part { kQueries, kKeys, kValues };

struct RopeCall {
  Tensors q, k, v;
  Tensor qkv;  // a fused projection, if there is one. The three inputs are then views of it.
  Tensor frequencies, cos, sin;
  Tensor frequency_tables, frequencies_out;  // the last is their gradient
  std::optional<PositionArguments> at;
  bool norm = true, center = false, across_heads = false, grouped = false;
  bool inverse = false, is_backward = false, given_out = false;
  int64_t key_heads = 0;  // if not 0, the argument q is a fused projection
  double eps = 0, weight_offset = 0;

  void take_inputs(Stack* stack) {
    q.in = stack->tensor("q");
    k.in = stack->optional_tensor("k");
    q.weight.in = stack->optional_tensor("q_weight");
    k.weight.in = stack->optional_tensor("k_weight");
    q.bias.in = stack->optional_tensor("q_bias");
    k.bias.in = stack->optional_tensor("k_bias");
    frequencies = stack->optional_tensor("frequencies");
    cos = stack->optional_tensor("cos");
    sin = stack->optional_tensor("sin");
  }

  void take_options(Stack* stack) {
    at.emplace(stack);
    eps = stack->real();
    weight_offset = stack->real();
    across_heads = stack->flag();
    norm = stack->flag();
    center = stack->flag();
    key_heads = stack->integer();
    grouped = stack->flag();
    q.in.name = key_heads ? "qkv" : norm ? "q" : "x";
  }

  // The arguments of `rope`.
  void take_forward(Stack* stack) {
    take_inputs(stack);
    take_options(stack);
    inverse = stack->flag();
  }

  // Checks a fused projection, moves it to `qkv`, and makes the inputs its views.
  void split();
  // Of a tensor that is shaped like `qkv`. No view can show groups of queries, so theirs has the
  // stride within a group, and a kernel steps over the heads between by `group`.
  Tensor view_of(Part part, const Tensor& whole) const;
  int64_t group() const;  // of adjacent query heads, or 0 if they are evenly spaced
  // A tensor for the result of one input.
  Tensor new_output(const Tensor& x) const {
    return x.new_empty(x.dim, x.sizes, (qkv ? qkv : x).memory_order(), x.dtype);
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

// Of the inputs and options. It splits a fused projection.
void check(RopeCall& call, const Spec& spec);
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
