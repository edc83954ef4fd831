// Shows the tests what csrc/cuda/tiling.h decides.

#include "cuda/norm_tiling.h"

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

// These leave whole, by_tokens, pairing and q's walk.
static int show(const Norm& a, const Target* target) {
  const NormTiling tiling = tile(a, target->busy_threads);
  last[0] = tiling.whole;
  last[1] = tiling.by_tokens;
  last[2] = tiling.pairing;
  last[3] = tiling.items[0].walk;
  return kOk;
}

PE_EXPORT int pe_norm_rotate(const NormOptions* options, const NormSizes* sizes,
                             const NormBuffers* buffers, const Target* target) {
  return show(norm_of(*options, *sizes, *buffers), target);
}

PE_EXPORT int pe_norm_rotate_backward(const NormOptions* options, const NormSizes* sizes,
                                      const NormGradientBuffers* buffers, const Target* target) {
  return show(gradient_of(*options, *sizes, *buffers), target);
}

PE_EXPORT int64_t show_tiling(int field) { return last[field]; }

PE_EXPORT int64_t pe_interface_digest() { return kDigest; }

}  // namespace pe
