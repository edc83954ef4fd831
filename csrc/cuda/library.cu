// The CUDA library's C interface. Kernels go to the calling thread's current device.

#include "norm_lanes.cuh"

namespace pe {

PE_KERNEL probe() {}

PE_EXPORT int64_t pe_interface_digest() { return kDigest; }

PE_EXPORT const char* pe_describe_error(int64_t status) { return describe_error(status); }

PE_EXPORT int64_t pe_can_run() { return can_run(probe); }

int launch_add(const Geometry&, const Buffers&, const Tiling&, void* stream);
int launch_rotate(const Geometry&, const Buffers&, const Tiling&, void* stream);

PE_EXPORT int pe_encode(const EncodeOptions* options, const EncodeSizes* sizes,
                        const EncodeBuffers* buffers, const Target* target) {
  const Geometry g = geometry_of(*options, *sizes, *buffers);
  const Buffers io = buffers_of(*buffers);
  const auto launcher = g.kind == kRotary ? launch_rotate : launch_add;
  return launcher(g, io, tile(g, io, target->busy_threads), target->stream);
}

static int launch_either(const Norm& a, const NormTiling& tiling, void* stream) {
  return (tiling.by_tokens ? launch_norm_tokens : launch_norm_heads)(a, tiling, stream);
}

PE_EXPORT int pe_norm_rotate(const NormOptions* options, const NormSizes* sizes,
                             const NormBuffers* buffers, const Target* target) {
  const Norm a = norm_of(*options, *sizes, *buffers);
  return launch_either(a, tile(a, target->busy_threads), target->stream);
}

PE_EXPORT int pe_norm_rotate_backward(const NormOptions* options, const NormSizes* sizes,
                                      const NormGradientBuffers* buffers, const Target* target) {
  const Norm a = gradient_of(*options, *sizes, *buffers);
  const NormTiling tiling = tile(a, target->busy_threads);
  if (const int status = launch_either(a, tiling, target->stream)) return status;
  return launch_sum_weights(a, tiling, target->stream);
}

}  // namespace pe
