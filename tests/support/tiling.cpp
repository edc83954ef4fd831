// Shows the tests what csrc/cuda/tiling.h decides.

#include "cuda/tiling.h"

namespace pe {

PE_EXPORT void show_divisor(uint64_t value, int bits, Divisor* found) {
  *found = divisor(value, bits);
}

// In place of the kernel: leaves lean, along_seq, pairing and walk for show_tiling.
static int64_t last[4];

PE_EXPORT int pe_encode(const EncodeOptions* options, const EncodeSizes* sizes,
                        const EncodeBuffers* buffers, const Target* target) {
  const Tiling tiling =
      tile(geometry_of(*options, *sizes, *buffers), buffers_of(*buffers), target->busy_threads);
  last[0] = tiling.lean;
  last[1] = tiling.along_seq;
  last[2] = tiling.pairing;
  last[3] = tiling.walk;
  return kOk;
}

PE_EXPORT int64_t show_tiling(int field) { return last[field]; }

PE_EXPORT int64_t pe_interface_digest() { return kDigest; }

}  // namespace pe
