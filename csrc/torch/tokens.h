// Where the tokens of a call are, and how the kernels step through them.
#pragma once

#include "spec.h"
#include "stack.h"

namespace pe {

constexpr int kNoDim = -1;

// The stride or size along a dim that a tensor may lack.
static inline int64_t stride_at(const Tensor& x, int dim) { return dim < 0 ? 0 : x.strides[dim]; }
static inline int64_t size_at(const Tensor& x, int dim) { return dim < 0 ? 1 : x.sizes[dim]; }

// The first one to three dims of a tensor: a sequence, and maybe a batch and heads. The batch is
// the first that is not the sequence.
struct TokenDims {
  // `count` is the tensor's number of dims, less one if it has channels.
  TokenDims(const Tensor& x, int count, std::optional<int64_t> seq_dim);

  // With heads, a default could silently take them for the sequence.
  static TokenDims of_rows(const Tensor& x, std::optional<int64_t> seq_dim) {
    x.require(seq_dim || x.dim < 4, "come with a seq_dim if it has four dims");
    return TokenDims(x, x.dim - 1, seq_dim);
  }

  int count, seq, batch, head;
};

// The arguments that every op with positions takes.
struct PositionArguments {
  explicit PositionArguments(Stack* stack)
      : positions(stack->optional_tensor("positions")),
        offsets(stack->optional_tensor("offset")),
        offset(stack->integer()),
        spec(stack->string()),
        seq_dim(stack->optional_integer()) {}

  void check(const Spec& spec, const Tensor& x, const TokenDims& dims) const;
  void make_readable(const Spec& spec);
  // Whether they are given for each batch row.
  bool are_per_row(const Spec& spec, const TokenDims& dims) const;

  Tensor positions, offsets;
  int64_t offset;
  String spec;
  std::optional<int64_t> seq_dim;
};

// The dims that the kernels take for seq and for batch. They share a position among all the others,
// so `batch` is kNoDim unless the position varies along it.
struct KernelDims {
  int seq, batch;
};

// Sets the length and all that describes the positions. `g` must have its angles already.
KernelDims describe_positions(Geometry* g, Buffers* io, const Spec& spec,
                              const PositionArguments& given, const Tensor& x,
                              const TokenDims& dims);

// For the `encode` kernel. `in` is rows of channels, or ids.
TensorDesc describe_tensor(const Tensor& in, const Tensor& out, KernelDims dims);

}  // namespace pe
