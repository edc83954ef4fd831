// Shows the tests what csrc/cuda/tiling.h decides.

#include "cuda/norm_tiling.h"

namespace pe {

PE_EXPORT void show_divisor(uint64_t value, int bits, Divisor* found) {
  *found = divisor(value, bits);
}

constexpr int64_t kBusyThreads = 1 << 16;  // as in csrc/cuda/backend.cu

// What the last call would have been launched with.
static int64_t last[4];

PE_EXPORT int64_t show_tiling(int field) { return last[field]; }

static int encode(const Geometry& g, const Buffers& io, void*) {
  const Tiling tiling = tile(g, io, kBusyThreads);
  last[0] = tiling.fast_path;
  last[1] = tiling.along_seq;
  last[2] = tiling.pairing;
  last[3] = tiling.rows_per_thread;
  return kOk;
}

static int norm(const Norm& a, void*) {
  const NormTiling tiling = tile(a, kBusyThreads);
  last[0] = tiling.vectorized;
  last[1] = tiling.kernel;
  last[2] = tiling.pairing;
  last[3] = tiling.work_items[0].rows_per_thread;
  return kOk;
}

static int convert(const Frequencies&, void*) { return kOk; }

PE_EXPORT const Backend* pe_cuda_backend() {
  static const Backend backend{"tiling", encode, nullptr, norm, norm, convert};
  return &backend;
}

}  // namespace pe
