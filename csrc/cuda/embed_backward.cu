// The embedding backward, from tokens sorted by id. No atomics: every sum has a fixed order.
//
// The first kernel gives every thread an equal chunk of tokens, however skewed the ids are. It
// writes the row of each id that lies within the chunk, and a partial sum for one that crosses its
// edge. The second writes the remaining rows: zeros, or the sum of an id's partial sums, which are
// divided among the warps of a block.

#include "../gradient_rows.h"
#include "dropout.cuh"
#include "reduce.cuh"
#include "row_slices.cuh"

namespace pe {

struct EmbedBackwardArgs : EmbedBackward {
  int64_t num_slices, join_blocks;
};

// A slice of V adjacent channels, for rows that are not rotated.
template <class T, int V, bool kDrops>
struct PlainSlice {
  static constexpr int N = V, kRows = kInFlight;
  using Loaded = Packet<T, V>;
  int channel;

  PE_METHOD PlainSlice(const EmbedBackwardArgs&) : channel(slice_index() * V) {}

  PE_METHOD void load(const T* row, Loaded* loaded) const { loaded->load(row + channel); }

  PE_METHOD void unpack(const EmbedBackwardArgs& a, const Loaded& loaded, int64_t t,
                        float* values) const {
    PE_UNROLL for (int i = 0; i < V; ++i) values[i] = loaded[i];
    if constexpr (kDrops) drop<V>(a.g, *a.io.seed, index_of_token(a.g, a.io, t) + channel, values);
  }

  template <class Out>
  PE_METHOD void store(Out* row, const float* values) const {
    Packet<Out, V>::store(row + channel, values);
  }
};

// A slice of pairs, which get the inverse rotation of their token's position.
template <class T>
struct RotatedSlice : RowSlice<T, kElementwise> {
  using Slice = RowSlice<T, kElementwise>;
  using Loaded = Fragment<T, Slice::V>;
  static constexpr int kRows = 1;

  PE_METHOD RotatedSlice(const EmbedBackwardArgs& a) : Slice(a.g, slice_index(), a.num_slices) {}

  PE_METHOD void load(const T* row, Loaded* loaded) const { *loaded = Slice::load(row); }

  PE_METHOD void unpack(const EmbedBackwardArgs& a, const Loaded& loaded, int64_t t,
                        float* values) const {
    loaded.unpack(values);
    if (a.io.seed) {
      const uint64_t first = index_of_token(a.g, a.io, t);
      PE_UNROLL for (int j = 0; j < Slice::N; ++j) {
        drop<1>(a.g, *a.io.seed, first + this->channel(j), values + j);
      }
    }
    float cos[Slice::V] = {}, sin[Slice::V] = {};
    if (this->is_rotated) this->compute_cos_sin(a.g, a.io, batch_of(a, t), seq_of(a, t), cos, sin);
    this->rotate(values, cos, sin);
  }
};

template <class T, class Slice>
PE_KERNEL sum_chunks(PE_ARGUMENT EmbedBackwardArgs a) {
  constexpr int N = Slice::N, kRows = Slice::kRows;
  const int64_t chunk = work_item_index(), begin = chunk << a.shift;
  if (begin >= a.tokens || slice_index() >= a.num_slices) return;
  const int64_t full = (chunk + 1) << a.shift, end = full < a.tokens ? full : a.tokens;
  const Slice slice(a);
  const auto id_at = [&](int64_t at) { return outside(at, a.tokens) ? -1 : a.sorted_ids[at]; };
  int64_t id = id_at(begin);
  bool continued = id_at(begin - 1) == id;
  float sum[N] = {};
  PE_ROLLED for (int64_t at = begin; at < end; at += kRows) {
    int64_t tokens[kRows] = {}, next_ids[kRows];
    typename Slice::Loaded loaded[kRows];
    PE_UNROLL for (int r = 0; r < kRows; ++r) {
      if (at + r < end) tokens[r] = a.order[at + r];
    }
    PE_UNROLL for (int r = 0; r < kRows; ++r) {
      slice.load(static_cast<const T*>(a.grad) + gradient_row(a, tokens[r]), loaded + r);
    }
    PE_UNROLL for (int r = 0; r < kRows; ++r) next_ids[r] = id_at(at + r + 1);
    PE_UNROLL for (int r = 0; r < kRows && at + r < end; ++r) {
      float values[N];
      slice.unpack(a, loaded[r], tokens[r], values);
      PE_UNROLL for (int i = 0; i < N; ++i) sum[i] += values[i];
      if (next_ids[r] == id && at + r + 1 < end) continue;
      if (continued || next_ids[r] == id) {
        slice.store(a.partials + (2 * chunk + !continued) * a.g.width, sum);
      } else if (!outside(id, a.num_rows) && id != a.skipped_id) {
        PE_UNROLL for (int i = 0; i < N; ++i) sum[i] *= scale_of(a.scale, a.scales);
        const int64_t row = id * a.g.width;
        if (a.out_type == kFloat32) slice.store(static_cast<float*>(a.out) + row, sum);
        if (a.out_type == kBfloat16) slice.store(static_cast<BFloat16*>(a.out) + row, sum);
        if (a.out_type == kFloat16) slice.store(static_cast<Float16*>(a.out) + row, sum);
      }
      PE_UNROLL for (int i = 0; i < N; ++i) sum[i] = 0;
      id = next_ids[r];
      continued = false;
    }
  }
}

// If an id starts in `chunk` and continues past its end, adds up that id's partial sums. One block
// handles kWarp * V channels.
template <int V>
PE_INLINE void join_partials(const EmbedBackwardArgs& a, int chunk, int channel) {
  constexpr int kLoads = 8, kWarps = kThreads / kWarp;
  const int64_t past = int64_t{chunk + 1} << a.shift, id = a.sorted_ids[past - 1];
  if (a.sorted_ids[past] != id || outside(id, a.num_rows) || id == a.skipped_id) return;
  if (a.starts[id] >> a.shift != chunk) return;
  const int last = (a.starts[id + 1] - 1) >> a.shift;
  const bool inside = channel < a.g.width;
  float sum[V] = {};
  PE_ROLLED for (int from = chunk + threadIdx.y; from <= last; from += kLoads * kWarps) {
    Packet<float, V> parts[kLoads] = {};
    PE_UNROLL for (int r = 0, n = from; r < kLoads; ++r, n += kWarps) {
      const int64_t row = 2 * n + (n == chunk);
      if (inside && n <= last) parts[r].load(a.partials + row * a.g.width + channel);
    }
    PE_UNROLL for (int r = 0; r < kLoads; ++r) {
      PE_UNROLL for (int i = 0; i < V; ++i) sum[i] += parts[r][i];
    }
  }
  sum_in_block<V>(sum, kWarp);
  PE_UNROLL for (int i = 0; i < V; ++i) sum[i] *= scale_of(a.scale, a.scales);
  if (inside && threadIdx.y == 0) store_as<V>(a.out_type, a.out, id * a.g.width + channel, sum);
}

// One warp handles a row, and clears it if no token adds to it.
template <int V>
PE_INLINE void clear_row(const EmbedBackwardArgs& a, int64_t row) {
  if (row >= a.num_rows) return;
  const int64_t begin = a.starts[row], end = a.starts[row + 1];
  if (begin == end || row == a.skipped_id) {
    const float zeros[V] = {};
    for (int channel = threadIdx.x * V; channel < a.g.width; channel += kWarp * V) {
      store_as<V>(a.out_type, a.out, row * a.g.width + channel, zeros);
    }
  }
  // A bad id sorts before the first row or after the last.
  const bool has_bad_id = (row == 0 && begin != 0) || (row + 1 == a.num_rows && end != a.tokens);
  PE_REQUIRE(!has_bad_id, kBadId, "ids must be rows of the weight");
}

// The blocks that join come first, so that a long sum overlaps the clearing.
template <int V, int kCleared>
PE_KERNEL finish_rows(PE_ARGUMENT EmbedBackwardArgs a) {
  if (blockIdx.x >= a.join_blocks) return clear_row<kCleared>(a, work_item_index(a.join_blocks));
  const uint32_t edges = a.chunks - 1;
  join_partials<V>(a, blockIdx.x % edges, (blockIdx.x / edges * kWarp + threadIdx.x) * V);
}

static int launch_chunks(EmbedBackwardArgs a, void* stream) {
  return with_type(a.g.type, [&](auto element) {
    using T = decltype(element);
    constexpr int V = kPacketSize<T>;
    const int64_t stride_bits = a.outer_stride | a.middle_stride | a.inner_stride | a.g.width;
    auto kernel =
        a.io.seed ? sum_chunks<T, PlainSlice<T, 1, true>> : sum_chunks<T, PlainSlice<T, 1, false>>;
    a.num_slices = a.g.width;
    if (a.g.kind == kRotary) {
      kernel = sum_chunks<T, RotatedSlice<T>>;
      a.num_slices = count_slices(a.g, V);
    } else if (is_aligned(a.grad) && stride_bits % V == 0) {
      kernel = a.io.seed ? sum_chunks<T, PlainSlice<T, V, true>>
                         : sum_chunks<T, PlainSlice<T, V, false>>;
      a.num_slices = a.g.width / V;
    }
    return launch_grid(kernel, grid_for(a.num_slices, a.chunks), stream, a);
  });
}

int launch_embed_backward(const EmbedBackward& given, void* stream) {
  EmbedBackwardArgs a{given};
  if (const int status = launch_chunks(a, stream)) return status;

  const bool vectorized = a.g.width % (16 / element_size(a.out_type)) == 0;
  auto kernel = a.out_type == kFloat32 ? finish_rows<4, 4> : finish_rows<4, 8>;
  if (!vectorized) kernel = finish_rows<1, 1>;
  Grid grid{0, 1, kWarp, kThreads / kWarp};
  a.join_blocks = (a.chunks - 1) * divide_up(a.g.width, vectorized ? 4 * kWarp : kWarp);
  grid.blocks_x = a.join_blocks + divide_up(a.num_rows, grid.threads_y);
  return launch_grid(kernel, grid, stream, a);
}

}  // namespace pe
