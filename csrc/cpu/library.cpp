// The CPU library's C interface: picks the instruction set and shares work among threads.

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "../positions.h"
#include "kernels.h"

namespace pe {
namespace {

constexpr int64_t kBytesPerThread = 1 << 17;  // less is quicker than waking a thread
constexpr int64_t kMaxParts = 512;

// torch_get_num_threads and torch_parallel_for, of LibTorch's stable C ABI. Python hands them over,
// so that building needs no torch. Both return 0 for success.
using CountThreads = int32_t (*)(uint32_t*);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*work)(int64_t begin, int64_t end, void*), void* context);
CountThreads count_threads = nullptr;
ParallelFor parallel_for = nullptr;

const Kernels& kernels_up_to([[maybe_unused]] int64_t cap) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (cap >= kAvx512 && avx512) return kernels_avx512;
  if (cap >= kAvx2 && avx2) return kernels_avx2;
#endif
  return kernels_baseline;
}

// Faulting in a fresh output 4 KB at a time costs more than computing it. The advice is taken back
// when the output is written, or it would hold for whatever the allocator puts there next.
class HugePages {
 public:
  HugePages(const Geometry& g, const Target& target, void* data, int64_t bytes) {
    constexpr uintptr_t kHuge = 2 << 20;
    if (!target.huge_pages || g.given_out || !data) return;
    const uintptr_t address = reinterpret_cast<uintptr_t>(data);
    begin_ = (address + kHuge - 1) / kHuge * kHuge;
    end_ = (address + bytes) / kHuge * kHuge;
    advise(true);
  }
  HugePages(const HugePages&) = delete;
  ~HugePages() { advise(false); }

 private:
  void advise([[maybe_unused]] bool wanted) const {
#ifdef MADV_HUGEPAGE
    if (begin_ >= end_) return;
    madvise(reinterpret_cast<void*>(begin_), end_ - begin_,
            wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }

  uintptr_t begin_ = 0, end_ = 0;
};

template <class Work>
Status in_parallel(int64_t bytes, Work work) {
  uint32_t threads = 1;
  if (bytes < 2 * kBytesPerThread || !count_threads || count_threads(&threads)) return work(0, 1);
  struct Job {
    Work& work;
    int parts;
    bool is_done[kMaxParts] = {};
    std::atomic<Status> status{kOk};
  } job{work, static_cast<int>(least(least(threads, kMaxParts), bytes / kBytesPerThread))};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    for (int64_t part = begin; part < end; ++part) {
      if (job.is_done[part]) continue;  // in place, a second run would turn its rows twice
      if (const Status status = job.work(part, job.parts)) job.status = status;
      job.is_done[part] = true;
    }
  };
  if (parallel_for(0, job.parts, 1, run, &job)) run(0, job.parts, &job);
  return job.status;
}

// A stable counting sort that leaves out the skipped id. `starts` has rows + 2 entries.
template <class Id>
Status group_tokens(const RowSums& a, const Id* ids, int64_t* starts, int64_t* order) {
  std::fill_n(starts, a.num_rows + 2, 0);
  for (int64_t t = 0; t < a.tokens; ++t) {
    if (outside(ids[t], a.num_rows)) return kBadId;
    if (ids[t] != a.skipped_id) ++starts[int64_t{ids[t]} + 2];
  }
  for (int64_t row = 2; row < a.num_rows + 2; ++row) starts[row] += starts[row - 1];
  for (int64_t t = 0; t < a.tokens; ++t) {
    if (ids[t] != a.skipped_id) order[starts[int64_t{ids[t]} + 1]++] = t;
  }
  return kOk;
}

Status norm_in_parallel(const Norm& a, const Target& target) {
  const auto bytes = [&](const NormSide& x) {
    return x.batch * x.length * x.heads * a.g.width * element_size(a.g.type);
  };
  const auto& [q, k] = a.sides;
  const HugePages for_q(a.g, target, q.out, bytes(q)), for_k(a.g, target, k.out, bytes(k));
  const Kernels& kernels = kernels_up_to(target.instruction_set);
  return in_parallel(bytes(q) + bytes(k),
                     [&](int part, int parts) { return kernels.norm_rotate(a, part, parts); });
}

}  // namespace

float* scratch(int64_t floats) {
  struct Block {
    ~Block() { std::free(data); }
    void* data = nullptr;
    int64_t bytes = 0;
  };
  thread_local Block block;
  const int64_t bytes = (floats * 4 + 63) / 64 * 64;
  if (bytes > block.bytes) {
    std::free(block.data);
    block.data = std::aligned_alloc(64, bytes);
    block.bytes = block.data ? bytes : 0;
  }
  return static_cast<float*>(block.data);
}

PE_EXPORT int64_t pe_interface_digest() { return kDigest; }

PE_EXPORT void pe_use_threads(void* count, void* run) {
  count_threads = reinterpret_cast<CountThreads>(count);
  parallel_for = reinterpret_cast<ParallelFor>(run);
}

PE_EXPORT const char* pe_instruction_set(int64_t cap) { return kernels_up_to(cap).name; }

PE_EXPORT int pe_encode(const EncodeOptions* options, const EncodeSizes* sizes,
                        const EncodeBuffers* buffers, const Target* target) {
  Geometry g = geometry_of(*options, *sizes, *buffers);
  const Buffers io = buffers_of(*buffers);
  if (io.scales) g.scale = narrowed(*io.scales);
  const auto bytes = [&](const Operand& x) {
    return x.batch * x.heads * g.length * g.width * element_size(g.type);
  };
  const auto& [x, k] = g.operands;
  const HugePages for_x(g, *target, io.out[0], bytes(x)), for_k(g, *target, io.out[1], bytes(k));
  const Kernels& kernels = kernels_up_to(target->instruction_set);
  return in_parallel(bytes(x) + bytes(k),
                     [&](int part, int parts) { return kernels.encode(g, io, part, parts); });
}

PE_EXPORT int pe_sum_rows(const SumOptions* options, const SumSizes* sizes,
                          const SumBuffers* buffers, const Target* target) {
  RowSums a = sums_of(*options, *sizes, *buffers);
  if (a.scales) a.scale = narrowed(*a.scales);
  const std::unique_ptr<int64_t[]> memory(new (std::nothrow) int64_t[a.num_rows + 2 + a.tokens]);
  if (!memory) return kNoMemory;
  int64_t *starts = memory.get(), *order = starts + a.num_rows + 2;
  const void* const ids = buffers->ids;
  const Status status = a.g.id_type == kInt64
                            ? group_tokens(a, static_cast<const int64_t*>(ids), starts, order)
                            : group_tokens(a, static_cast<const int32_t*>(ids), starts, order);
  if (status) return status;
  const int64_t row_bytes = a.g.width * element_size(a.out_type);
  const HugePages for_out(a.g, *target, a.out, a.num_rows * row_bytes);
  const Kernels& kernels = kernels_up_to(target->instruction_set);
  return in_parallel((a.num_rows + a.tokens) * row_bytes, [&](int part, int parts) {
    return kernels.sum_rows(a, {starts, order}, part, parts);
  });
}

PE_EXPORT int pe_norm_rotate(const NormOptions* options, const NormSizes* sizes,
                             const NormBuffers* buffers, const Target* target) {
  return norm_in_parallel(norm_of(*options, *sizes, *buffers), *target);
}

PE_EXPORT int pe_norm_rotate_backward(const NormOptions* options, const NormSizes* sizes,
                                      const NormGradientBuffers* buffers, const Target* target) {
  const Norm a = gradient_of(*options, *sizes, *buffers);
  const Kernels& kernels = kernels_up_to(target->instruction_set);
  if (const Status status = norm_in_parallel(a, *target)) return status;
  const int64_t floats = (sizes->q.partial_rows + sizes->k.partial_rows) * a.g.width;
  return in_parallel(floats / 8, [&](int part, int parts) {  // few of the rows are in use
    kernels.sum_weights(a, part, parts);
    return kOk;
  });
}

}  // namespace pe
