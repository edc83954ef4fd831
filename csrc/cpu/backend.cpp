// The CPU backend: picks the instruction set and shares work among threads.

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#include "../frequencies.h"
#include "../terms.h"
#include "kernels.h"

namespace pe {
namespace {

constexpr int64_t kBytesPerThread = 1 << 17;  // less is quicker than waking a thread
constexpr int64_t kMaxParts = 512;

CountThreads count_threads = nullptr;
ParallelFor parallel_for = nullptr;

template <class Work>
Status in_parallel(int64_t bytes, Work work) {
  uint32_t threads = 1;
  if (bytes < 2 * kBytesPerThread || !count_threads || count_threads(&threads)) return work(0, 1);
  struct Job {
    Work& work;
    int parts;
    bool is_done[kMaxParts] = {};
    std::atomic<Status> status{kOk};
  } job{work, static_cast<int>(min(min(threads, kMaxParts), bytes / kBytesPerThread))};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    Job& job = *static_cast<Job*>(context);
    for (int64_t part = begin; part < end; ++part) {
      if (job.is_done[part]) continue;  // in place, a repeat would rotate its rows twice
      if (const Status status = job.work(part, job.parts)) job.status = status;
      job.is_done[part] = true;
    }
  };
  if (parallel_for(0, job.parts, 1, run, &job)) run(0, job.parts, &job);
  return job.status;
}

// A stable counting sort that leaves out the skipped id. `starts` has rows + 2 entries.
template <class Id>
Status group_tokens(const EmbedBackward& a, const Id* ids, int64_t* starts, int64_t* order) {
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

template <const Kernels& kKernels>
int encode(const Geometry& given, const Buffers& io, void*) {
  Geometry g = given;
  if (io.scales) g.scale = narrowed(*io.scales);
  const auto& [x, k] = g.tensors;
  const int64_t rows = (x.batch * x.heads + k.batch * k.heads) * g.length;
  return in_parallel(rows * g.width * element_size(g.type),
                     [&](int part, int parts) { return kKernels.encode(g, io, part, parts); });
}

template <const Kernels& kKernels>
int embed_backward(const EmbedBackward& given, void*) {
  EmbedBackward a = given;
  if (a.scales) a.scale = narrowed(*a.scales);
  const std::unique_ptr<int64_t[]> memory(new (std::nothrow) int64_t[a.num_rows + 2 + a.tokens]);
  if (!memory) return kNoMemory;
  int64_t *starts = memory.get(), *order = starts + a.num_rows + 2;
  const Status status = a.g.id_type == kInt64
                            ? group_tokens(a, static_cast<const int64_t*>(a.io.ids), starts, order)
                            : group_tokens(a, static_cast<const int32_t*>(a.io.ids), starts, order);
  if (status) return status;
  const int64_t row_bytes = a.g.width * element_size(a.out_type);
  return in_parallel((a.num_rows + a.tokens) * row_bytes, [&](int part, int parts) {
    return kKernels.embed_backward(a, {starts, order}, part, parts);
  });
}

template <const Kernels& kKernels>
int norm_rotate(const Norm& a, void*) {
  int64_t rows = all_rows(a);
  for (const HeadCopy& x : a.copies) rows += x.batch * x.length * x.heads;
  return in_parallel(rows * a.g.width * element_size(a.g.type),
                     [&](int part, int parts) { return kKernels.norm_rotate(a, part, parts); });
}

template <const Kernels& kKernels>
int norm_rotate_backward(const Norm& a, void*) {
  if (const int status = norm_rotate<kKernels>(a, nullptr)) return status;
  const int64_t floats = (a.tensors[0].partial_rows + a.tensors[1].partial_rows) * a.g.width;
  return in_parallel(floats / 8, [&](int part, int parts) {  // few of the rows are in use
    kKernels.sum_partials(a, part, parts);
    return kOk;
  });
}

template <const Kernels& kKernels>
int embed_sum(const EmbedSum& given, void*) {
  EmbedSum a = given;
  if (a.io.scales) a.g.scale = *a.io.scales;
  return in_parallel(all_tokens(a) * a.g.width * element_size(a.g.type),
                     [&](int part, int parts) { return kKernels.embed_sum(a, part, parts); });
}

int convert_frequencies(const Frequencies& a, void*) {
  for (int64_t head = 0; head < a.heads; ++head) {
    for (int64_t pair = 0; pair < a.num_freqs; ++pair) convert_frequency(a, head, pair);
  }
  return kOk;
}

template <const Kernels& kKernels>
const Backend* backend_of() {
  static const Backend backend{kKernels.name,
                               encode<kKernels>,
                               embed_backward<kKernels>,
                               norm_rotate<kKernels>,
                               norm_rotate_backward<kKernels>,
                               convert_frequencies,
                               embed_sum<kKernels>,
                               nullptr};
  return &backend;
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

PE_EXPORT void pe_use_threads(CountThreads count, ParallelFor run) {
  count_threads = count;
  parallel_for = run;
}

PE_EXPORT const Backend* pe_cpu_backend(const char* instruction_set) {
  const auto is = [=](const char* name) { return std::strcmp(instruction_set, name) == 0; };
  if (!is("baseline") && !is("avx2") && !is("avx512")) return nullptr;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && is("avx512")) return backend_of<kernels_avx512>();
  if (avx2 && !is("baseline")) return backend_of<kernels_avx2>();
#endif
  return backend_of<kernels_baseline>();
}

}  // namespace pe
