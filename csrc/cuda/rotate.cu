// Lookup, scale and rotation, for q and k in one launch.
//
// A thread holds V pairs at one position, generates their cosines and sines once, and turns up to
// kHeads heads. Bytes moved per head: a row in, a row out. It loads both halves of all its pairs
// before it stores one, and no other thread touches them, so the output may be the input.

#include "dropout.cuh"
#include "pairs.cuh"

namespace pe {

constexpr int kHeads = kMaxWalk;

template <class T, int V, bool kAdjacent, bool kLean>
PE_KERNEL rotate(PE_ARGUMENT Geometry g, PE_ARGUMENT Buffers io, PE_ARGUMENT Tiling tiling) {
  Walk<T, kLean ? kDirect : kEither, kHeads> walk;
  const bool is_k = blockIdx.x >= static_cast<uint32_t>(tiling.items[1].first_block);
  if (!walk.template locate<false>(g, io, tiling, is_k)) return;
  const PairLane lane = find_lane<V>(g, lane_index());
  const bool has_second = V > 1 || lane.counts[1] > 0;  // a copied run may be odd
  walk.source += lane.first;
  walk.out += lane.first;
  const int apart = lane.second - lane.first;

  // The rows are asked for before the angles, so that the two waits overlap.
  const T* rows[kHeads];
  bool unencoded[kHeads];
  Packet<T, V> x[kHeads][2];
  walk.next(g, io, rows, unencoded);
  PE_UNROLL for (int r = 0; r < kHeads; ++r) {
    if (r < walk.left) x[r][0].template load<false>(rows[r]);
    if (r < walk.left) x[r][1].template load<false>(has_second ? rows[r] + apart : rows[r]);
  }
  float cos[V] = {}, sin[V] = {};
  if (lane.turns) generate<V, kLean ? kIntegers : kDoubles>(g, io, walk.b, walk.s, lane, cos, sin);

  PE_UNROLL for (int r = 0; r < kHeads && r < walk.left; ++r, walk.out += walk.out_step) {
    float y[2 * V];
    PE_UNROLL for (int i = 0; i < 2 * V; ++i) y[i] = x[r][i / V][i % V];
    if (lane.turns && !unencoded[r]) {
      turn<V, kAdjacent>(y, cos, sin);
    } else if (!kLean) {
      PE_UNROLL for (int i = 0; i < 2 * V; ++i) y[i] *= scale_of(g.scale, io.scales);
    }
    if (!kLean && io.seed) {
      const uint64_t index = index_at(g, io, walk.out - static_cast<T*>(io.out[0]));
      drop<V>(g, *io.seed, index, y);
      drop<V>(g, *io.seed, index + apart, y + V);
    }
    Packet<T, V>::store(walk.out, y);
    if (has_second) Packet<T, V>::store(walk.out + apart, y + V);
  }
  walk.finish();
}

int launch_rotate(const Geometry& g, const Buffers& io, const Tiling& tiling, void* stream) {
  return with_type(g.type, [&](auto element) {
    using T = decltype(element);
    constexpr int V = kWide<T>;
    auto kernel = rotate<T, 1, false, false>;
    if (tiling.wide && tiling.pairing == kInterleaved) {
      kernel = tiling.lean ? rotate<T, V, true, true> : rotate<T, V, true, false>;
    } else if (tiling.wide) {
      kernel = tiling.lean ? rotate<T, V, false, true> : rotate<T, V, false, false>;
    }
    return launch_grid(kernel, tiling.grid, stream, g, io, tiling);
  });
}

}  // namespace pe
