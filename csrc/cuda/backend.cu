// The CUDA backend. Kernels go to the calling thread's current device.

#include "norm_slices.cuh"

namespace pe {

// A thread takes fewer rows until there are about this many threads: enough to fill an H100. The
// tests lower it, to give small calls the tiling of large ones.
extern "C" {
__attribute__((visibility("default"))) int64_t pe_busy_threads = 1 << 16;
}

int launch_add(const Geometry&, const Buffers&, const Tiling&, void* stream);
int launch_rotate(const Geometry&, const Buffers&, const Tiling&, void* stream);
int launch_embed_backward(const EmbedBackward&, void* stream);
int launch_convert_frequencies(const Frequencies&, void* stream);
int launch_sort_ids(const SortIds&, void* stream);
int launch_narrow_ids(const SortIds&, int32_t* narrowed, void* stream);
int launch_find_starts(const SortIds&, void* stream);

static int encode(const Geometry& g, const Buffers& io, void* stream) {
  const auto launcher = g.kind == kRotary ? launch_rotate : launch_add;
  return launcher(g, io, tile(g, io, pe_busy_threads), stream);
}

static int launch_norm(const Norm& a, const NormTiling& tiling, void* stream) {
  return (tiling.by_tokens ? launch_norm_tokens : launch_norm_heads)(a, tiling, stream);
}

static int norm_rotate(const Norm& a, void* stream) {
  return launch_norm(a, tile(a, pe_busy_threads), stream);
}

static int norm_rotate_backward(const Norm& a, void* stream) {
  const NormTiling tiling = tile(a, pe_busy_threads);
  if (const int status = launch_norm(a, tiling, stream)) return status;
  return launch_sum_partials(a, tiling, stream);
}

PE_EXPORT const Backend* pe_cuda_backend() {
  static const GpuFunctions gpu{launch_sort_ids, launch_narrow_ids, launch_find_starts, upload,
                                release,         is_capturing,      describe_error};
  static const Backend backend{"cuda",
                               encode,
                               launch_embed_backward,
                               norm_rotate,
                               norm_rotate_backward,
                               launch_convert_frequencies,
                               &gpu};
  return &backend;
}

PE_KERNEL probe() {}

// Why the kernels cannot run on the current device, or null if they can.
PE_EXPORT const char* pe_cuda_obstacle() {
  const int status = can_run(probe);
  return status ? describe_error(status) : nullptr;
}

}  // namespace pe
