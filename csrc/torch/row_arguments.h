// The arguments that the lookups, their gradient and add share.
#pragma once

#include "tokens.h"

namespace pe {

struct RowArguments {
  explicit RowArguments(Stack* stack)
      : scales(stack->optional_tensor("scales")),
        seed(stack->optional_tensor("seed")),
        token_numbers(stack->optional_tensor("token_numbers")),
        at(stack),
        scale(stack->real()),
        dropout(stack->real()) {}

  // Checks them against the tokens of x, and then makes them readable. `order` is the output's.
  void prepare(const Spec& spec, const Tensor& x, const TokenDims& dims, const Dims& order);
  // Sets the scale and the dropout.
  void describe(Geometry* g, Buffers* io) const;

  Tensor scales, seed, token_numbers;
  PositionArguments at;
  double scale, dropout;
};

// For the rows of a learned encoding.
void check_table(const Tensor& table, const Spec& spec, const Tensor& rows);
void describe_table(Geometry* g, Buffers* io, const Tensor& table);

// The checks of a lookup's ids, but for their values.
void check_ids(const Tensor& ids, const Tensor& beside, int64_t rows);
// As a row number, or -1 for none.
int64_t padding_row(std::optional<int64_t> padding_idx, int64_t rows);

// These throw std::out_of_range, for a CPU kernel that has met a bad one.
void check_id_values(const Tensor& ids, int64_t rows, const std::string& name = "ids");
[[noreturn]] void refuse_learned_positions(const Geometry& g, const Buffers& io);

}  // namespace pe
