// Lookup, scale and rotation, for q and k in one launch.
//
// A thread holds V pairs at one position, generates their cosines and sines once, and rotates up to
// kHeads heads. Bytes moved per head: a row in, a row out. It loads both halves of all its pairs
// before it stores one, and no other thread touches them, so the output may be the input.

#include "dropout.cuh"
#include "tensor_angles.cuh"

namespace pe {

constexpr int kHeads = kMaxRowsPerThread;

// With kTensors the angles come as tensors, and there is no lookup, scale or dropout.
template <class T, int V, bool kIsInterleaved, bool kFastPath, bool kTensors = false>
PE_KERNEL rotate(PE_ARGUMENT Geometry g, PE_ARGUMENT Buffers io, PE_ARGUMENT Tiling tiling) {
  RowCursor<T, kFastPath ? kDirect : kGeneral, kHeads> cursor;
  const bool is_k = blockIdx.x >= static_cast<uint32_t>(tiling.work_items[1].first_block);
  if (!cursor.template locate<false>(g, io, tiling, is_k)) return;
  const PairSlice slice = find_slice<V>(g, slice_index());
  const bool has_second = V > 1 || slice.counts[1] > 0;  // a copied segment may have an odd width
  cursor.source += slice.first;
  cursor.out += slice.first;
  const int apart = slice.second - slice.first;

  // The rows' loads are issued before the angles are computed, so that the two latencies overlap.
  const T* rows[kHeads];
  bool unencoded[kHeads];
  Packet<T, V> x[kHeads][2];
  cursor.next(g, io, rows, unencoded);
  PE_UNROLL for (int r = 0; r < kHeads; ++r) {
    if (r < cursor.left) x[r][0].template load<false>(rows[r]);
    if (r < cursor.left) x[r][1].template load<false>(has_second ? rows[r] + apart : rows[r]);
  }
  float cos[kNumAngles<V, kTensors>] = {}, sin[kNumAngles<V, kTensors>] = {};
  if (slice.is_rotated) {
    if constexpr (kTensors) {
      const int64_t head = angle_head(tiling.work_items[is_k], cursor.h);
      tensor_cos_sin<V, kDoubles, V == 1>(g, io, cursor.b, cursor.s, head, slice, kIsInterleaved,
                                          cos, sin);
    } else {
      compute_cos_sin<V, kFastPath ? kIntegers : kDoubles>(g, io, cursor.b, cursor.s, slice, cos,
                                                           sin);
    }
  }

  PE_UNROLL for (int r = 0; r < kHeads && r < cursor.left; ++r, cursor.out += cursor.out_step) {
    float y[2 * V];
    PE_UNROLL for (int i = 0; i < 2 * V; ++i) y[i] = x[r][i / V][i % V];
    if (slice.is_rotated && !unencoded[r]) {
      rotate_pairs<V, kIsInterleaved, kTensors>(y, cos, sin);
    } else if (!kFastPath && !kTensors) {
      PE_UNROLL for (int i = 0; i < 2 * V; ++i) y[i] *= scale_of(g.scale, io.scales);
    }
    if (!kFastPath && !kTensors && io.seed) {
      const uint64_t index = index_at(g, io, cursor.out - static_cast<T*>(io.out[0]));
      drop<V>(g, *io.seed, index, y);
      drop<V>(g, *io.seed, index + apart, y + V);
    }
    Packet<T, V>::store(cursor.out, y);
    if (has_second) Packet<T, V>::store(cursor.out + apart, y + V);
  }
  cursor.finish();
}

int launch_rotate(const Geometry& g, const Buffers& io, const Tiling& tiling, void* stream) {
  return with_type(g.type, [&](auto element) {
    using T = decltype(element);
    constexpr int V = kPacketSize<T>;
    auto kernel = rotate<T, 1, false, false>;
    if (g.angles.source != kFromSpec) {
      kernel = !tiling.vectorized               ? rotate<T, 1, false, false, true>
               : tiling.pairing == kInterleaved ? rotate<T, V, true, false, true>
                                                : rotate<T, V, false, false, true>;
    } else if (tiling.vectorized && tiling.pairing == kInterleaved) {
      kernel = tiling.fast_path ? rotate<T, V, true, true> : rotate<T, V, true, false>;
    } else if (tiling.vectorized) {
      kernel = tiling.fast_path ? rotate<T, V, false, true> : rotate<T, V, false, false>;
    }
    return launch_grid(kernel, tiling.grid, stream, g, io, tiling);
  });
}

}  // namespace pe
