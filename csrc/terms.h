// Finds a token's rows and position in embed_sum, for CPU and CUDA kernels alike.
#pragma once

#include "positions.h"

namespace pe {

struct Token {
  int64_t index[3];
};

PE_INLINE int64_t all_tokens(const EmbedSum& a) { return a.sizes[0] * a.sizes[1] * a.sizes[2]; }

PE_INLINE Token token_at(const EmbedSum& a, int64_t t) {
  const int64_t rest = t / a.sizes[2];
  return {{rest / a.sizes[1], rest % a.sizes[1], t % a.sizes[2]}};
}

// Or 0, for a dim of -1. A variable index would keep the token out of a GPU's registers.
PE_INLINE int64_t index_along(const Token& token, int64_t dim) {
  return dim == 2 ? token.index[2] : dim == 1 ? token.index[1] : dim == 0 ? token.index[0] : 0;
}

PE_INLINE int64_t offset_of(const Token& token, const int64_t* strides) {
  return token.index[0] * strides[0] + token.index[1] * strides[1] + token.index[2] * strides[2];
}

// Where the token's row starts in the term's data, or -1 for a bad id.
PE_INLINE int64_t row_of(const Term& term, const Token& token) {
  const int64_t at = offset_of(token, term.strides);
  if (!term.ids) return at;
  const int64_t id = read_integer(term.ids, term.id_type, at);
  return outside(id, term.rows) ? -1 : id * term.row_stride;
}

PE_INLINE int64_t chunk_start(const EmbedSum& a, int64_t chunk) {
  const int64_t tokens = all_tokens(a), start = (tokens + a.chunks - 1) / a.chunks * chunk;
  return start < tokens ? start : tokens;
}

}  // namespace pe
