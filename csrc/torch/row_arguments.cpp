#include "row_arguments.h"

#include <cmath>
#include <stdexcept>

#include "../positions.h"

namespace pe {
namespace {

// The lowest and highest of some row numbers.
struct Range {
  int64_t low = 0, high = 0;

  void include(int64_t value) {
    low = min(low, value);
    high = max(high, value);
  }

  [[noreturn]] void refuse(const char* name, int64_t rows) const {
    throw std::out_of_range(std::string(name) + " must be in [0, " + std::to_string(rows) +
                            "), got " + std::to_string(low < 0 ? low : high));
  }
};

// Kernels find a token's number by its place in the output's memory.
void check_numbering(const Tensor& numbers, const Tensor& x, int count, const Dims& order) {
  if (numbers) {
    bool fits = numbers.type == kInt64 && numbers.dim == count;
    for (int d = 0; d < count; ++d) fits = fits && numbers.sizes[d] == x.sizes[d];
    numbers.require(fits && numbers.is_dense_in(order),
                    "hold an int64 for each token, in the output's memory order");
    return;
  }
  for (int64_t place = 0, last = -1; place < count; ++place) {
    if (x.sizes[order[place]] == 1) continue;
    x.require(order[place] > last, "be in row-major order for dropout, or come with token_numbers");
    last = order[place];
  }
}

}  // namespace

void RowArguments::prepare(const Spec& spec, const Tensor& x, const TokenDims& dims,
                           const Dims& order) {
  if (spec.source != kFromSpec) refuse("spec must hold its own frequencies, got one with a source");
  at.check(spec, x, dims);
  at.make_readable(spec);
  for (const Tensor* each : {&scales, &seed, &token_numbers}) each->check(x);
  if (scales) scales.require(scales.type == kFloat32 && scales.dim == 0, "be a float32 scalar");
  if (!(dropout >= 0 && dropout <= 1)) {
    refuse("dropout must be in [0, 1], got " + std::to_string(dropout));
  }
  if (seed) {
    seed.require(seed.type == kInt64 && seed.dim == 0, "be an int64 scalar");
    check_numbering(token_numbers, x, dims.count, order);
  } else if (dropout != 0 || token_numbers) {
    refuse("seed must be given with dropout or token_numbers, got None");
  }
}

void RowArguments::describe(Geometry* g, Buffers* io) const {
  g->scale = narrowed(scale);
  io->scales = static_cast<const float*>(scales.data());
  if (!seed) return;
  g->drop_below = std::nearbyint(dropout * 65536);
  g->kept_factor = dropout == 1 ? 0 : 1 / (1 - dropout);
  io->seed = static_cast<const uint64_t*>(seed.data());
  io->token_numbers = static_cast<const uint64_t*>(token_numbers.data());
}

void check_table(const Tensor& table, const Spec& spec, const Tensor& rows) {
  if (!table) {
    if (spec.kind == kLearned) refuse("table must be given for a learned encoding, got None");
    return;
  }
  table.check(rows);
  table.require(spec.kind == kLearned, "be None, except for a learned encoding");
  table.require(is_kernel_float(table.type), "be float32, bfloat16 or float16");
  table.require(table.dim == 2 && table.sizes[0] > 0 && table.width() == rows.width(),
                "have at least one row, and the input's channels");
}

void describe_table(Geometry* g, Buffers* io, const Tensor& table) {
  if (!table) return;
  g->table_type = table.type;
  g->table_rows = table.sizes[0];
  g->table_stride = table.strides[0];
  io->table = table.data();
}

void check_ids(const Tensor& ids, const Tensor& beside, int64_t rows) {
  ids.check(beside);
  ids.require(ids.type == kInt64 || ids.type == kInt32, "be int64 or int32");
  if (rows == 0 && ids.numel() != 0) {
    throw std::out_of_range("ids must be empty for a weight with no rows, got " +
                            std::to_string(ids.numel()) + " of them");
  }
}

int64_t padding_row(std::optional<int64_t> padding_idx, int64_t rows) {
  if (!padding_idx) return -1;
  if (*padding_idx < -rows || *padding_idx >= rows) {
    refuse("padding_idx must be in [" + std::to_string(-rows) + ", " + std::to_string(rows - 1) +
           "], got " + std::to_string(*padding_idx));
  }
  return *padding_idx < 0 ? *padding_idx + rows : *padding_idx;
}

void check_id_values(const Tensor& ids, int64_t rows, const std::string& name) {
  Range range;
  const void* const data = ids.data();
  for (int64_t n = 0; n < ids.numel(); ++n) {
    int64_t at = 0;
    for (int64_t d = 0, rest = n; d < ids.dim; rest /= ids.sizes[d++]) {
      at += rest % ids.sizes[d] * ids.strides[d];
    }
    range.include(read_integer(data, ids.type, at));
  }
  if (range.low < 0 || range.high >= rows) range.refuse(name.c_str(), rows);
}

void refuse_learned_positions(const Geometry& g, const Buffers& io) {
  Range range;
  for (int64_t b = 0; b < g.tensors[0].batch; ++b) {
    for (int64_t s = 0; s < g.length; ++s) {
      range.include(read_position<kIntegers>(g, io, b, s).whole);
    }
  }
  range.refuse("positions", g.table_rows);
}

}  // namespace pe
