// A whole input layer. A block holds a token's sum in registers, 8 or 16 channels to a thread.
//
// Thread n finds the token's row in term n, so all ids are read at once. In backward a block takes
// a chunk of tokens, and keeps its share of the gradients of the weight and the bias in registers.
// The mean is corrected by that of what it leaves, so its error follows the spread of a row.
// Bytes moved per token: an id and a row in for each term, and a row out.

#include "../terms.h"
#include "dropout.cuh"
#include "position_row.cuh"
#include "reduce.cuh"

namespace pe {

constexpr int kSlice = 8;
static_assert(sizeof(EmbedSum) <= 4096 && kMaxTerms <= kWarp);
static_assert(kMaxNormedSum <= 2 * kSlice * kLargeBlock);

// A thread's N channels, which it moves V at a time. They do not depend on V, and so nor do the
// bits of a sum.
template <int N, int V, bool kMayEncode>
struct Channels {
  const EmbedSum& a;

  // Calls body(place among the N, channel) for each run of V that the row has.
  template <class Body>
  PE_METHOD void each(Body body) const {
    PE_UNROLL for (int j = 0; j < N; j += V) {
      const int slice = (blockIdx.y * (N / kSlice) + j / kSlice) * blockDim.x + threadIdx.x;
      const int channel = slice * kSlice + j % kSlice;
      if (channel < a.g.width) body(j, channel);
    }
  }

  PE_METHOD void load(int type, const void* data, int64_t at, float* values) const {
    if (data) each([&](int j, int channel) { load_as<V>(type, data, at + channel, values + j); });
  }

  PE_METHOD void store(int type, void* data, int64_t at, const float* values) const {
    each([&](int j, int channel) { store_as<V>(type, data, at + channel, values + j); });
  }

  PE_METHOD void drop(int64_t t, float* values) const {
    if (!a.io.seed) return;
    const uint64_t seed = *a.io.seed, first = index_of_token(a.g, a.io, t);
    each([&](int j, int channel) { pe::drop<V>(a.g, seed, first + channel, values + j); });
  }

  // Channels past the row's end are zero.
  PE_METHOD void add_up(const Token& token, float* x) const {
    struct Rows {
      int64_t of[kMaxTerms];
    };
    Rows& rows = shared<Rows>();
    sync_block();  // the previous token's have been read
    if (threadIdx.x < a.count) {
      const int64_t row = row_of(a.terms[threadIdx.x], token);
      PE_REQUIRE(row >= 0, kBadId, "the ids of terms[this thread's x] must be rows of the table");
      rows.of[threadIdx.x] = row < 0 ? 0 : row;
    }
    PE_UNROLL for (int j = 0; j < N; ++j) x[j] = -0.0f;
    if (kMayEncode && a.g.kind != kNone) {
      const int64_t b = index_along(token, a.batch_dim), s = index_along(token, a.seq_dim);
      each([&](int j, int channel) {
        GeneralPositionRow<V> generator(a.g, a.io, channel, b, s);
        generator.next(a.g, a.io, 0, x + j);
        generator.finish();
      });
    }
    sync_block();
    float scale = scale_of(a.g.scale, a.io.scales);
    PE_ROLLED for (int n = 0; n < a.count; ++n, scale = 1) {
      each([&](int j, int channel) {
        float row[V];
        load_as<V>(a.terms[n].type, a.terms[n].data, rows.of[n] + channel, row);
        PE_UNROLL for (int i = 0; i < V; ++i) x[j + i] = fmaf(row[i], scale, x[j + i]);
      });
    }
  }

  PE_METHOD void subtract(float value, float* x) const {
    each([&](int j, int) { PE_UNROLL for (int i = 0; i < V; ++i) x[j + i] -= value; });
  }

  // The means over the row of x, and of x times y.
  PE_METHOD void means(const float* x, const float* y, float* both) const {
    both[0] = both[1] = 0;
    PE_UNROLL for (int j = 0; j < N; ++j) {
      both[0] += x[j];
      both[1] = fmaf(x[j], y[j], both[1]);
    }
    sum_all<2>(both);
    both[0] = a.center ? both[0] / a.g.width : 0;
    both[1] /= a.g.width;
  }

  // In place. Returns the factor.
  PE_METHOD float normalize(float* x) const {
    float both[2];
    if (a.center) {
      means(x, x, both);
      subtract(both[0], x);
    }
    means(x, x, both);
    subtract(both[0], x);
    const float square = both[1] - both[0] * both[0] + a.eps;
    const float factor = square < kSmallestSquare ? 0 : inverse_root(square);
    PE_UNROLL for (int j = 0; j < N; ++j) x[j] *= factor;
    return factor;
  }

  PE_METHOD void load_weight(float* weight) const {
    PE_UNROLL for (int j = 0; j < N; ++j) weight[j] = 1;
    load(a.weight_type, a.weight, 0, weight);
  }
};

template <int N, int V, bool kMayEncode>
PE_LARGE_KERNEL embed_sum(PE_ARGUMENT EmbedSum a) {
  const Channels<N, V, kMayEncode> own{a};
  PE_ROLLED for (int64_t t = blockIdx.x; t < all_tokens(a); t += INT32_MAX) {
    float x[N];
    own.add_up(token_at(a, t), x);
    if (a.has_norm) {
      float weight[N], bias[N] = {};
      own.normalize(x);
      own.load_weight(weight);
      own.load(a.bias_type, a.bias, 0, bias);
      PE_UNROLL for (int j = 0; j < N; ++j) x[j] = fmaf(x[j], weight[j], bias[j]);
    }
    own.drop(t, x);
    own.store(a.g.type, a.io.out[0], t * a.g.width, x);
  }
}

template <int N, int V, bool kMayEncode>
PE_LARGE_KERNEL embed_sum_backward(PE_ARGUMENT EmbedSum a) {
  const Channels<N, V, kMayEncode> own{a};
  float weight_sums[N] = {}, bias_sums[N] = {};
  const int64_t end = chunk_start(a, blockIdx.x + 1);
  PE_ROLLED for (int64_t t = chunk_start(a, blockIdx.x); t < end; ++t) {
    const Token token = token_at(a, t);
    float x[N], grad[N] = {}, weight[N], both[2];
    own.add_up(token, x);
    const float factor = own.normalize(x);
    own.load(a.grad_type, a.grad, offset_of(token, a.grad_strides), grad);
    own.drop(t, grad);
    own.load_weight(weight);
    PE_UNROLL for (int j = 0; j < N; ++j) {
      weight_sums[j] = fmaf(grad[j], x[j], weight_sums[j]);
      bias_sums[j] += grad[j];
      grad[j] *= weight[j];
    }
    own.means(grad, x, both);
    PE_UNROLL for (int j = 0; j < N; ++j) x[j] = fmaf(x[j], -both[1], grad[j] - both[0]) * factor;
    own.store(kFloat32, a.io.out[0], t * a.g.width, x);
  }
  own.store(kFloat32, a.partials, 2 * a.g.width * blockIdx.x, weight_sums);
  own.store(kFloat32, a.partials, 2 * a.g.width * blockIdx.x + a.g.width, bias_sums);
}

static bool has_aligned_rows(const EmbedSum& a) {
  const auto bits_of = [](const int64_t* strides) { return strides[0] | strides[1] | strides[2]; };
  int64_t bits = a.g.width | a.g.table_stride | bits_of(a.grad_strides);
  bool aligned = is_aligned(a.io.table) && is_aligned(a.weight) && is_aligned(a.bias) &&
                 is_aligned(a.grad) && is_aligned(a.io.out[0]);
  for (int n = 0; n < a.count; ++n) {
    const Term& term = a.terms[n];
    bits |= term.ids ? term.row_stride : bits_of(term.strides);
    aligned = aligned && is_aligned(term.data);
  }
  return aligned && bits % kSlice == 0;
}

template <int N, int V, bool kMayEncode = true>
int launch_with(const EmbedSum& a, void* stream) {
  const int64_t threads = min(divide_up(a.g.width, N * kWarp) * kWarp, kLargeBlock);
  const int64_t blocks = a.grad ? a.chunks : min(a.sizes[0] * a.sizes[1] * a.sizes[2], INT32_MAX);
  return launch(a.grad ? embed_sum_backward<N, V, kMayEncode> : embed_sum<N, V, kMayEncode>,
                dim3(blocks, divide_up(a.g.width, N * threads)), dim3(threads), stream, a);
}

int launch_embed_sum(const EmbedSum& a, void* stream) {
  const bool is_wide = a.has_norm && a.g.width > kSlice * kLargeBlock;
  if (has_aligned_rows(a)) {
    // Without the code of an encoding, a thread needs far fewer registers.
    if (!is_wide && a.g.kind == kNone) return launch_with<kSlice, kSlice, false>(a, stream);
    return (is_wide ? launch_with<2 * kSlice, kSlice> : launch_with<kSlice, kSlice>)(a, stream);
  }
  return (is_wide ? launch_with<2 * kSlice, 1> : launch_with<kSlice, 1>)(a, stream);
}

}  // namespace pe
