// Helpers for a channel slice, the channels that one thread handles: finding the thread's rows, and
// converting their elements to and from float32.
#pragma once

#include <type_traits>

#ifndef PE_DEVICE_HEADER
#define PE_DEVICE_HEADER "device.cuh"
#endif
#include PE_DEVICE_HEADER
#include "tiling.h"

namespace pe {

constexpr int kInFlight = 4;  // rows that a thread loads before it uses the first

template <class T>
constexpr int kPacketSize = 16 / sizeof(T);

// V elements as they lie in memory, aligned to their size or to 16 bytes.
template <class T, int V>
struct Packet {
  static constexpr int kBytes = sizeof(T) * V, kAccess = kBytes < 16 ? kBytes : 16;
  uint32_t words[(kBytes + 3) / 4];

  template <bool kReadOnly = true>
  PE_METHOD void load(const T* from) {
    PE_UNROLL for (int i = 0; i < kBytes; i += kAccess) {
      read<kAccess, kReadOnly>(from + i / sizeof(T), words + i / 4);
    }
  }

  PE_METHOD float operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else if constexpr (std::is_same_v<T, Float16>) {
      return from_float16(i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xffff);
    } else {
      return as_float(words[i]);
    }
  }

  static PE_METHOD void store(T* to, const float* values) {
    Packet packet;
    PE_UNROLL for (int i = 0; i < V; i += 4 / sizeof(T)) {
      if constexpr (sizeof(T) == 2) {
        packet.words[i / 2] = pack(T{}, values[i], V > 1 ? values[i + 1] : 0.0f);
      } else {
        packet.words[i] = as_word(values[i]);
      }
    }
    PE_UNROLL for (int i = 0; i < kBytes; i += kAccess) {
      write<kAccess>(to + i / sizeof(T), packet.words + i / 4);
    }
  }
};

template <class T, int V>
PE_INLINE void load_floats(const void* data, int64_t at, float* values) {
  Packet<T, V> packet;
  packet.load(static_cast<const T*>(data) + at);
  PE_UNROLL for (int i = 0; i < V; ++i) values[i] = packet[i];
}

PE_INLINE float scale_of(float number, const float* tensor) { return tensor ? *tensor : number; }

PE_INLINE int slice_index() { return blockIdx.y * blockDim.x + threadIdx.x; }

template <class Index = uint64_t>
PE_INLINE Index work_item_index(uint32_t first_block = 0) {
  return static_cast<Index>(blockIdx.x - first_block) * blockDim.y + threadIdx.y;
}

// Returns the remainder and leaves the quotient in n, whose top bit must be clear.
template <class Index>
PE_INLINE Index divide(Index& n, const Divisor& by) {
  const Index quotient = multiply_high(2 * n, static_cast<Index>(by.magic)) >> by.shift;
  const Index remainder = n - quotient * static_cast<Index>(by.value);
  n = quotient;
  return remainder;
}

// Where rows come from. The first two are for the fast path: every size, and every stride in bytes,
// fits 31 bits, and ids are int64 with none unencoded. kGeneral decides at run time, and takes
// anything.
enum RowSource { kDirect, kLookup, kGeneral };

// Iterates over the rows of one thread, kRows at a time.
template <class T, RowSource kSource, int kRows = kInFlight>
struct RowCursor {
  using Index = std::conditional_t<kSource == kGeneral, uint64_t, uint32_t>;

  const T* source;
  T* out;
  uint64_t id_at;
  Index in_step, out_step, b, s, h;
  int left;
  bool bad_id = false;

  // False for a thread past the end.
  template <bool kAlongSeq>
  PE_METHOD bool locate(const Geometry& g, const Buffers& io, const Tiling& tiling, int tensor) {
    const WorkItems& work_items = tiling.work_items[tensor];
    const TensorDesc& x = g.tensors[tensor];
    b = work_item_index<Index>(work_items.first_block);
    if (b >= static_cast<Index>(work_items.count) ||
        slice_index() >= static_cast<int>(tiling.grid.num_slices)) {
      return false;
    }
    const Index inner = divide(b, work_items.inner), middle = divide(b, work_items.middle);
    const Index rows_per_thread = static_cast<uint32_t>(tiling.rows_per_thread);
    const bool heads_inner = static_cast<int>(work_items.heads_inner);
    h = heads_inner ? inner : middle;
    s = heads_inner ? middle : inner;
    if constexpr (kAlongSeq) {
      s *= rows_per_thread;
    } else {
      h *= rows_per_thread;
    }
    const Index remaining = kAlongSeq ? g.length - s : x.heads - h;
    left = remaining < rows_per_thread ? remaining : rows_per_thread;
    const auto offset = [&](Index batch, Index seq, Index head) {
      return uint64_t{b} * batch + uint64_t{s} * seq + uint64_t{h} * head;
    };
    id_at = offset(x.in_batch, x.in_seq, x.in_head);
    source = static_cast<const T*>(io.in[tensor]) + (gathers(g) ? 0 : id_at);
    out = static_cast<T*>(io.out[tensor]) + offset(x.out_batch, x.out_seq, x.out_head);
    in_step = kAlongSeq ? x.in_seq : x.in_head;
    out_step = kAlongSeq ? x.out_seq : x.out_head;
    return true;
  }

  static PE_METHOD bool gathers(const Geometry& g) {
    return kSource == kGeneral ? g.id_type != kAbsent : kSource == kLookup;
  }

  // Finds the next input rows, and which of them get no positional encoding. A bad id reads row 0
  // and sets bad_id.
  PE_METHOD void next(const Geometry& g, const Buffers& io, const T** rows, bool* unencoded) {
    if (!gathers(g)) {
      PE_UNROLL for (int r = 0; r < kRows; ++r, source += in_step) {
        rows[r] = source;
        unencoded[r] = false;
      }
      return;
    }
    int64_t ids[kRows] = {};
    PE_UNROLL for (int r = 0; r < kRows; ++r, id_at += in_step) {
      if (r < left) ids[r] = read_integer(io.ids, kSource == kLookup ? kInt64 : g.id_type, id_at);
    }
    PE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Index row = outside(ids[r], g.rows) ? 0 : ids[r], bytes = g.row_stride * sizeof(T);
      rows[r] =
          reinterpret_cast<const T*>(reinterpret_cast<const char*>(source) + uint64_t{row} * bytes);
      unencoded[r] = kSource == kGeneral && ids[r] == g.unencoded_id;
      bad_id |= outside(ids[r], g.rows);
    }
  }

  PE_METHOD void finish() const { PE_REQUIRE(!bad_id, kBadId, "ids must be rows of the weight"); }
};

// Reads or writes V elements of a type that is known only at run time.
template <int V>
PE_INLINE void load_as(int type, const void* data, int64_t at, float* values) {
  if (type == kBfloat16) load_floats<BFloat16, V>(data, at, values);
  if (type == kFloat16) load_floats<Float16, V>(data, at, values);
  if (type == kFloat32) load_floats<float, V>(data, at, values);
}

template <int V>
PE_INLINE void store_as(int type, void* data, int64_t at, const float* values) {
  if (type == kBfloat16) Packet<BFloat16, V>::store(static_cast<BFloat16*>(data) + at, values);
  if (type == kFloat16) Packet<Float16, V>::store(static_cast<Float16*>(data) + at, values);
  if (type == kFloat32) Packet<float, V>::store(static_cast<float*>(data) + at, values);
}

template <class... Arguments>
int launch_grid(void (*kernel)(Arguments...), const Grid& grid, void* stream,
                const Arguments&... arguments) {
  return launch(kernel, dim3(grid.blocks_x, grid.blocks_y), dim3(grid.threads_x, grid.threads_y),
                stream, arguments...);
}

}  // namespace pe
