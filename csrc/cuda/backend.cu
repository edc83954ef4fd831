// The CUDA backend. Kernels go to the calling thread's current device.

#include "norm_slices.cuh"
#include "runtime.cuh"

namespace pe {

// A thread takes fewer rows until there are about this many threads: enough to fill an H100. The
// tests lower it, to give small calls the tiling of large ones.
extern "C" {
__attribute__((visibility("default"))) int64_t pe_busy_threads = 1 << 16;
}

int launch_add(const Geometry&, const Buffers&, const Tiling&, void* stream);
int launch_rotate(const Geometry&, const Buffers&, const Tiling&, void* stream);
int launch_embed_backward(const EmbedBackward&, void* stream);
int launch_embed_sum(const EmbedSum&, void* stream);
int launch_convert_frequencies(const Frequencies&, void* stream);
int launch_sort_ids(const SortIds&, void* stream);
int launch_narrow_ids(const SortIds&, void* stream);
int launch_find_starts(const SortIds&, void* stream);

static int encode(const Geometry& g, const Buffers& io, void* stream) {
  const auto launcher = g.kind == kRotary ? launch_rotate : launch_add;
  return launcher(g, io, tile(g, io, pe_busy_threads), stream);
}

// Without a norm, heads that are evenly spaced need no more than the kernel of a rotation.
static int rotate_only(const Norm& a, void* stream) {
  Geometry g = a.g;
  Buffers io = a.io;
  for (int n = 0; n < 2; ++n) {
    const NormTensor& x = a.tensors[n];
    g.tensors[n] = {x.batch,     x.heads,     x.grad_batch, x.grad_seq,
                    x.grad_head, x.out_batch, x.out_seq,    x.out_head};
    io.in[n] = x.grad ? x.grad : x.in;
    io.out[n] = x.out;
  }
  return encode(g, io, stream);
}

static int norm_q_and_k(const Norm& a, void* stream) {
  const auto& [q, k] = a.tensors;
  if (!a.has_norm && !a.freq_grad && !q.group && a.g.kind == kRotary) return rotate_only(a, stream);
  if (a.across_heads && k.batch && k.heads != q.heads) {  // a block has a row of threads for each
    Norm one = a;
    one.tensors[1] = {};
    if (const int status = norm_q_and_k(one, stream)) return status;
    one.tensors[0] = k;
    one.adds_to_freq_grad = true;
    return norm_q_and_k(one, stream);
  }
  const NormTiling tiling = tile(a, pe_busy_threads);
  const auto launcher = tiling.kernel == kNormHeads    ? launch_norm_heads
                        : tiling.kernel == kNormTokens ? launch_norm_tokens
                                                       : launch_norm_sweeps;
  if (const int status = launcher(a, tiling, stream)) return status;
  return q.grad ? launch_sum_partials(a, tiling, stream) : kOk;
}

// Backward too, given gradients.
static int norm_rotate(const Norm& a, void* stream) {
  for (const HeadCopy& x : a.copies) {
    if (const int status = x.batch ? launch_copy_heads(x, a.g, stream) : kOk) return status;
  }
  return a.tensors[0].batch ? norm_q_and_k(a, stream) : kOk;
}

PE_EXPORT const Backend* pe_cuda_backend() {
  static const GpuFunctions gpu{
      launch_sort_ids, launch_narrow_ids, launch_find_starts, is_capturing, fault, describe_error};
  static const Backend backend{"cuda",           encode,      launch_embed_backward,
                               norm_rotate,      norm_rotate, launch_convert_frequencies,
                               launch_embed_sum, &gpu};
  return &backend;
}

PE_KERNEL probe() {}

// Why the kernels cannot run on the current device, or null if they can.
PE_EXPORT const char* pe_cuda_obstacle() {
  const int status = can_run(probe);
  return status ? describe_error(status) : nullptr;
}

}  // namespace pe
