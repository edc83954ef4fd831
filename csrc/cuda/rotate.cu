// Lookup, scale and rotation, for q and k in one launch.
//
// A thread holds V pairs at one position, generates their cosines and sines once, and turns up to
// kHeads heads. Its two packets come from the two halves of a run, whichever way the run is paired,
// so a warp's accesses are always contiguous. Bytes moved per head: a row in, a row out.

#include "waves.cuh"

namespace pe {

constexpr int kHeads = kMaxWalk;

// Where a lane's two packets lie, and the slots that turn each half of its pairs.
struct PairLane {
  int first, second, slots[2];
  bool turns, has_second;
};

template <int V>
PE_INLINE PairLane find_lane(const Geometry& g) {
  int lane = lane_index(), r = 0;
  PE_ROLLED for (;; ++r) {
    const int lanes = (static_cast<uint32_t>(g.runs[r].width) + 2 * V - 1) / (2 * V);
    if (lane < lanes) break;
    lane -= lanes;
  }
  const int pairing = g.runs[r].pairing, channel = g.runs[r].channel;
  const int width = g.runs[r].width, slot = g.runs[r].slot, half = (width + 1) >> 1;
  PairLane found{channel + lane * V, channel + lane * V + half, {slot + lane * V, 0}};
  found.slots[1] = found.slots[0] + V / 2;
  if (pairing == kInterleaved && V == 1) {
    found.first = channel + 2 * lane;
    found.second = found.first + 1;
  } else if (pairing == kInterleaved) {
    found.slots[0] = slot + lane * (V / 2);
    found.slots[1] = found.slots[0] + (half >> 1);
  }
  found.turns = pairing != kCopy;
  found.has_second = V > 1 || found.second < channel + width;  // a copied run may be odd
  return found;
}

template <int V, bool kLean>
PE_INLINE void generate(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                        const int* slots, float* cos, float* sin) {
  constexpr int kPiece = V > 1 ? V / 2 : 1;
  const Position p = read_position<!kLean>(g, io, b, s);
  const float unit = g.inverse ? -kRadiansPerUnit : kRadiansPerUnit;
  PE_UNROLL for (int piece = 0; piece < V / kPiece; ++piece) {
    Waves<kPiece> waves;
    waves.load(g, io, slots[piece], false);
    PE_UNROLL for (int i = 0; i < kPiece; ++i) {
      float angle = waves.angle(i, p.whole, unit), gain = waves.gain[i];
      if constexpr (!kLean) {
        angle = waves.angle(i, p, g, io, b, s) * (g.inverse ? -1.0f : 1.0f);
        gain *= g.scale;
      }
      cos[piece * kPiece + i] = gain * fast_cos(angle);
      sin[piece * kPiece + i] = gain * fast_sin(angle);
    }
  }
}

template <class T, int V, bool kAdjacent, bool kLean>
PE_KERNEL rotate(PE_ARGUMENT Geometry g, PE_ARGUMENT Buffers io, PE_ARGUMENT Tiling tiling) {
  Walk<T, kLean ? kDirect : kEither, kHeads> walk;
  const bool is_k = blockIdx.x >= static_cast<uint32_t>(tiling.items[1].first_block);
  if (!walk.template locate<false>(g, io, tiling, is_k)) return;
  const PairLane lane = find_lane<V>(g);
  walk.source += lane.first;
  walk.out += lane.first;
  const int apart = lane.second - lane.first;

  // The rows are asked for before the angles, so that the two waits overlap.
  const T* rows[kHeads];
  bool unencoded[kHeads];
  Packet<T, V> x[kHeads][2];
  walk.next(g, io, rows, unencoded);
  PE_UNROLL for (int r = 0; r < kHeads; ++r) {
    if (r < walk.left) x[r][0].load(rows[r]);
    if (r < walk.left) x[r][1].load(lane.has_second ? rows[r] + apart : rows[r]);
  }
  float cos[V] = {}, sin[V] = {};
  if (lane.turns) generate<V, kLean>(g, io, walk.b, walk.s, lane.slots, cos, sin);

  PE_UNROLL for (int r = 0; r < kHeads && r < walk.left; ++r, walk.out += walk.out_step) {
    float y[2 * V];
    PE_UNROLL for (int i = 0; i < 2 * V; ++i) y[i] = x[r][i / V][i % V];
    if (lane.turns && !unencoded[r]) {
      PE_UNROLL for (int i = 0; i < V; ++i) {
        const int first = kAdjacent ? 2 * i : i, second = kAdjacent ? 2 * i + 1 : V + i;
        const float u = y[first], v = y[second];
        y[first] = fmaf(u, cos[i], -(v * sin[i]));
        y[second] = fmaf(v, cos[i], u * sin[i]);
      }
    } else if (!kLean) {
      PE_UNROLL for (int i = 0; i < 2 * V; ++i) y[i] *= g.scale;
    }
    Packet<T, V>::store(walk.out, y);
    if (lane.has_second) Packet<T, V>::store(walk.out + apart, y + V);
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
