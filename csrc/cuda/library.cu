// The CUDA library's C interface. Kernels go to the calling thread's current device.

#include "lanes.cuh"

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

}  // namespace pe
