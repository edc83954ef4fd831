// A slice's cosines and sines where the angles come as tensors: a table, or learned frequencies.
//
// Each array has an entry for the first channel of each of V pairs, and then one for their second.
#pragma once

#include "pairs.cuh"

namespace pe {

// Among the heads that have angles of their own, the one that serves head `h` of a tensor.
PE_INLINE uint64_t angle_head(const WorkItems& work_items, uint64_t h) {
  divide(h, work_items.angle_group);
  return h;
}

// A token's row of the caller's cosines or sines.
struct TableRow {
  const char* data;
  int64_t step;  // in bytes
  int type;

  PE_METHOD TableRow(const TableDesc& table, const void* first, int64_t b, int64_t s, int64_t head)
      : type(table.type) {
    const int size = type == kFloat64 ? 8 : type == kFloat32 ? 4 : 2;
    data = static_cast<const char*>(first) + table_row(table, b, s, head) * size;
    step = table.entry * size;
  }

  PE_METHOD bool has_packets() const {
    return step == (type == kFloat32 ? 4 : 2) && reinterpret_cast<uintptr_t>(data) % 16 == 0;
  }

  PE_METHOD float operator[](int entry) const {
    const char* const at = data + entry * step;
    if (type == kFloat64) return *reinterpret_cast<const double*>(at);
    if (type == kFloat32) return *reinterpret_cast<const float*>(at);
    const uint32_t bits = *reinterpret_cast<const uint16_t*>(at);
    return type == kFloat16 ? from_float16(bits) : as_float(bits << 16);
  }
};

// The entries of a slice. If there is one for each channel, they lie as the slice's channels do.
// Otherwise only the first V are filled, one for each pair.
template <int V>
PE_INLINE void load_packets(const TableRow& row, const PairSlice& slice, bool per_channel,
                            float* entries) {
  if (per_channel) {
    load_as<V>(row.type, row.data, slice.first - slice.segment_channel, entries);
    load_as<V>(row.type, row.data, slice.second - slice.segment_channel, entries + V);
  } else {
    load_as<V / 2>(row.type, row.data, slice.first_freqs[0], entries);
    load_as<V / 2>(row.type, row.data, slice.first_freqs[1], entries + V / 2);
  }
}

// The same for both rows, an entry at a time. The loop is rolled, because every kernel holds a copy
// of it. Entries past the end of the row repeat its last.
template <int V>
PE_INLINE void gather(const TableRow& cos_row, const TableRow& sin_row, const PairSlice& slice,
                      bool per_channel, float* cos, float* sin) {
  constexpr int kHalfSlice = V > 1 ? V / 2 : 1;
  const int last = per_channel ? 2 * slice.last_freq + 1 : slice.last_freq;
  PE_ROLLED for (int piece = 0; piece < (per_channel ? 4 : 2); ++piece) {
    const TableRow row = piece % 2 ? sin_row : cos_row;
    const int channel = (piece < 2 ? slice.first : slice.second) - slice.segment_channel;
    PE_UNROLL for (int i = 0; i < V; ++i) {
      const int entry =
          per_channel ? channel + i : slice.first_freqs[i / kHalfSlice] + i % kHalfSlice;
      const float value = row[entry < last ? entry : last];
      if (piece == 0) cos[i] = value;
      if (piece == 1) sin[i] = value;
      if (piece == 2) cos[V + i] = value;
      if (piece == 3) sin[V + i] = value;
    }
  }
}

// From the order of `load_packets` to that of the pairs' first channels and then their second.
template <int V>
PE_INLINE void order_by_pair(const float* entries, bool per_channel, bool interleaved, float* out) {
  PE_UNROLL for (int j = 0; j < 2 * V; ++j) {
    out[j] = !per_channel ? entries[j % V] : interleaved ? entries[j % V * 2 + j / V] : entries[j];
  }
}

// Each axis adds to every pair's angle, by a frequency table of its own.
template <int V, Positions kPositions, bool kElementwise>
PE_INLINE void learned_cos_sin(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                               int64_t head, const PairSlice& slice, float* cos, float* sin) {
  constexpr int kHalfSlice = V > 1 ? V / 2 : 1, kPiece = kElementwise ? 1 : kHalfSlice;
  const int axes = g.axes, table_size = kNumFields * g.num_freqs;
  const uint32_t* table = io.freqs + head * axes * table_size;
  uint32_t phases[V] = {};
  float gains[V] = {}, nan_or_zero = 0;
  PE_ROLLED for (int axis = 0; axis < axes; ++axis, table += table_size) {
    const Position p = read_position<kPositions>(g, io, b, s, axis);
    nan_or_zero = fmaf(p.fraction, 0.0f, nan_or_zero);
    PE_UNROLL for (int first = 0; first < V; first += kPiece) {
      const int freq = slice.first_freqs[first / kHalfSlice] + first % kHalfSlice;
      Freqs<kPiece> freqs;
      freqs.load(g, table + (kElementwise && freq > slice.last_freq ? slice.last_freq : freq),
                 false);
      freqs.add_phases(g, p, phases + first);
      PE_UNROLL for (int i = 0; i < kPiece; ++i) gains[first + i] = freqs.gain[i];
    }
  }
  const float unit = g.inverse ? -kRadiansPerUnit : kRadiansPerUnit;
  PE_UNROLL for (int i = 0; i < V; ++i) {
    const float angle = fmaf(static_cast<int32_t>(phases[i]), unit, nan_or_zero);
    cos[i] = cos[V + i] = gains[i] * fast_cos(angle);
    sin[i] = sin[V + i] = gains[i] * fast_sin(angle);
  }
}

// `head` is an angle_head.
template <int V, Positions kPositions, bool kElementwise>
PE_INLINE void tensor_cos_sin(const Geometry& g, const Buffers& io, int64_t b, int64_t s,
                              int64_t head, const PairSlice& slice, bool interleaved, float* cos,
                              float* sin) {
  const Angles& angles = g.angles;
  if (angles.source == kFromFrequencies) {
    return learned_cos_sin<V, kPositions, kElementwise>(g, io, b, s, head, slice, cos, sin);
  }
  const TableRow cos_row(angles.cos, io.cos, b, s, head), sin_row(angles.sin, io.sin, b, s, head);
  const bool per_channel = angles.per_channel;
  float cos_entries[2 * V] = {}, sin_entries[2 * V] = {};
  if (kElementwise || !cos_row.has_packets() || !sin_row.has_packets()) {
    gather<V>(cos_row, sin_row, slice, per_channel, cos_entries, sin_entries);
  } else if constexpr (!kElementwise) {
    load_packets<V>(cos_row, slice, per_channel, cos_entries);
    load_packets<V>(sin_row, slice, per_channel, sin_entries);
  }
  order_by_pair<V>(cos_entries, per_channel, interleaved, cos);
  order_by_pair<V>(sin_entries, per_channel, interleaved, sin);
  if (!g.inverse) return;
  // The inverse of a table is its transpose, in which a pair's channels swap their sines.
  PE_UNROLL for (int i = 0; i < V; ++i) {
    const float first = sin[i];
    sin[i] = -sin[V + i];
    sin[V + i] = -first;
  }
}

}  // namespace pe
