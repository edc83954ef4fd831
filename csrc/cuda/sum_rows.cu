// The weight gradient, from tokens sorted by id. No atomics: every sum has a fixed order.
//
// The first kernel gives every thread an equal chunk of tokens, however skewed the ids are. It
// writes the row of each id that lies within the chunk, and a partial sum for one that crosses its
// edge. The second writes the remaining rows: zeros, or the sum of an id's partial sums.

#include "lanes.cuh"

namespace pe {

struct RowSums : SumOptions, Chunks {
  int64_t lanes;
  const void *grad, *ids;
  const int64_t *order, *starts;
  void* out;
  float *partials, scale;
};

template <int V>
PE_INLINE void write_row(const RowSums& a, int64_t row, int channel, float* sum) {
  PE_UNROLL for (int i = 0; i < V; ++i) sum[i] *= a.scale;
  store_as<V>(a.out_type, a.out, row * a.width + channel, sum);
}

template <class T, int V>
PE_KERNEL sum_chunks(PE_ARGUMENT RowSums a) {
  const int64_t chunk = item_index(), begin = chunk << a.shift;
  if (begin >= a.tokens || lane_index() >= a.lanes) return;
  const int64_t full = (chunk + 1) << a.shift, end = full < a.tokens ? full : a.tokens;
  const int channel = lane_index() * V;
  const auto key = [&](int64_t at) {
    return outside(at, a.tokens) ? -1 : read_integer(a.ids, a.id_type, at);
  };
  int64_t id = key(begin);
  bool continued = key(begin - 1) == id;
  float sum[V] = {};
  PE_ROLLED for (int64_t at = begin; at < end; at += kInFlight) {
    int64_t rows[kInFlight] = {}, following[kInFlight];
    Packet<T, V> x[kInFlight];
    PE_UNROLL for (int r = 0; r < kInFlight; ++r) {
      if (at + r < end) rows[r] = a.order[at + r];
    }
    PE_UNROLL for (int r = 0; r < kInFlight; ++r) {
      x[r].load(static_cast<const T*>(a.grad) + rows[r] * a.stride + channel);
    }
    PE_UNROLL for (int r = 0; r < kInFlight; ++r) following[r] = key(at + r + 1);
    PE_UNROLL for (int r = 0; r < kInFlight && at + r < end; ++r) {
      PE_UNROLL for (int i = 0; i < V; ++i) sum[i] += x[r][i];
      if (following[r] == id && at + r + 1 < end) continue;
      if (continued || following[r] == id) {
        Packet<float, V>::store(a.partials + (2 * chunk + !continued) * a.width + channel, sum);
      } else if (!outside(id, a.rows) && id != a.skipped_id) {
        write_row<V>(a, id, channel, sum);
      }
      PE_UNROLL for (int i = 0; i < V; ++i) sum[i] = 0;
      id = following[r];
      continued = false;
    }
  }
}

template <int V>
PE_KERNEL finish_rows(PE_ARGUMENT RowSums a) {
  const int64_t row = item_index();
  if (row >= a.rows || lane_index() >= a.lanes) return;
  const int channel = lane_index() * V;
  const int64_t begin = a.starts[row], end = a.starts[row + 1];
  const int first = begin >> a.shift, last = (end - 1) >> a.shift;
  float sum[V] = {};
  if (begin == end || row == a.skipped_id) {
    store_as<V>(a.out_type, a.out, row * a.width + channel, sum);
  } else if (first < last) {
    load_floats<float, V>(a.partials, (2 * first + 1) * a.width + channel, sum);
    PE_ROLLED for (int chunk = first + 1; chunk <= last; chunk += kInFlight) {
      Packet<float, V> x[kInFlight];
      PE_UNROLL for (int r = 0; r < kInFlight; ++r) {
        if (chunk + r <= last) x[r].load(a.partials + 2 * (chunk + r) * a.width + channel);
      }
      PE_UNROLL for (int r = 0; r < kInFlight && chunk + r <= last; ++r) {
        PE_UNROLL for (int i = 0; i < V; ++i) sum[i] += x[r][i];
      }
    }
    write_row<V>(a, row, channel, sum);
  }
  // A bad id sorts before the first row or after the last.
  const bool stray = (row == 0 && begin != 0) || (row + 1 == a.rows && end != a.tokens);
  PE_REQUIRE(!stray, kBadId, "ids must be rows of the weight");
}

PE_EXPORT int pe_sum_sorted_rows(const SumOptions* options, const SortedSizes* sizes,
                                 const SortedBuffers* buffers, const Target* target) {
  RowSums a{*options, sizes->chunks};
  a.grad = buffers->grad;
  a.ids = buffers->ids;
  a.order = static_cast<const int64_t*>(buffers->order);
  a.starts = static_cast<const int64_t*>(buffers->starts);
  a.out = buffers->out;
  a.partials = static_cast<float*>(buffers->partials);
  a.scale = buffers->scale;
  return with_type(a.type, [&](auto element) {
    using T = decltype(element);
    const bool wide = is_aligned(a.grad) && (a.stride | a.width) % kWide<T> == 0;
    a.lanes = wide ? a.width / kWide<T> : a.width;
    const Grid chunks = grid_for(a.lanes, divide_up(a.tokens, int64_t{1} << a.shift));
    const auto first = wide ? sum_chunks<T, kWide<T>> : sum_chunks<T, 1>;
    if (const int status = launch_grid(first, chunks, target->stream, a)) return status;
    const auto second = wide ? finish_rows<kWide<T>> : finish_rows<1>;
    return launch_grid(second, grid_for(a.lanes, a.rows), target->stream, a);
  });
}

}  // namespace pe
