// Registers the ops with torch when the library is loaded.
//
// They have no autograd. Python's ops of the same names, without the underscore, have it and call
// these. AOTInductor packages name them, so a schema may only gain arguments with defaults.
//
// Each has a twin, such as _triton_embed, that launches Triton's kernels in place of CUDA's. So a
// compiled graph keeps its backend, on whichever thread it runs.

#include <string>
#include <utility>
#include <vector>

#include "device.h"

namespace pe {
namespace {

#define PE_POSITIONS "Tensor? positions, Tensor? offsets, SymInt offset, str spec, int? seq_dim"
#define PE_ROWS                                                        \
  "Tensor? scales, Tensor? seed, Tensor? token_numbers, " PE_POSITIONS \
  ", float scale, float dropout"
#define PE_NORMED "Tensor? table, Tensor? norm_weight, Tensor? norm_bias"
#define PE_TERMS                                                                         \
  PE_ROWS                                                                                \
  ", Tensor[] terms, Tensor[] ids, int[] is_lookup, bool norm, bool center, float eps, " \
  "ScalarType dtype"
#define PE_Q_AND_K                                                                            \
  "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? q_bias, Tensor? k_bias, " \
  "Tensor? frequencies, Tensor? cos, Tensor? sin"
#define PE_OPTIONS                                                                    \
  PE_POSITIONS                                                                        \
  ", float eps, float weight_offset, bool across_heads, bool norm, bool center, int " \
  "key_heads, bool grouped"
#define PE_ROPE PE_Q_AND_K ", " PE_OPTIONS ", bool inverse"

using Boxed = void (*)(StableIValue*, uint64_t, uint64_t);

template <auto kOp, GpuKernels kKernels>
void boxed(StableIValue* values, uint64_t, uint64_t) {
  try {
    kOp(values, kKernels);
  } catch (const DeviceFailure& failure) {
    if (failure.gpu_index < 0) throw;
    const Device device(failure.gpu_index, kKernels);
    device.check(device.backend.gpu->fault());
    throw;
  }
}

struct Twins {
  Boxed plain, triton;
};

template <auto kOp>
constexpr Twins twins{boxed<kOp, GpuKernels::kCuda>, boxed<kOp, GpuKernels::kTriton>};

constexpr struct {
  const char* schema;
  Twins kernels;
} kOps[] = {
    {"_embed(Tensor ids, Tensor weight, Tensor? table, " PE_ROWS
     ", int? padding_idx, bool encode_padding) -> Tensor",
     twins<ops::embed>},
    {"_add(Tensor x, Tensor? table, " PE_ROWS ") -> Tensor", twins<ops::add>},
    {"_embed_backward(Tensor ids, Tensor grad, " PE_ROWS
     ", SymInt? padding_idx, SymInt num_rows, ScalarType dtype) -> Tensor",
     twins<ops::embed_backward>},
    {"_embed_sum(" PE_NORMED ", " PE_TERMS ") -> Tensor", twins<ops::embed_sum>},
    {"_embed_sum_backward(" PE_NORMED ", Tensor grad, " PE_TERMS
     ", SymInt chunks) -> (Tensor, Tensor)",
     twins<ops::embed_sum_backward>},
    {"_rope(" PE_ROPE ") -> (Tensor, Tensor?)", twins<ops::rope>},
    {"_rope_out(" PE_ROPE ", bool out_is_new, Tensor(a!)[] out) -> ()", twins<ops::rope_out>},
    {"_rope_backward(" PE_Q_AND_K ", Tensor? q_grad, Tensor? k_grad, Tensor? v_grad, " PE_OPTIONS
     ", bool[] output_mask) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
     twins<ops::rope_backward>},
};

std::vector<std::pair<std::string, Boxed>> all_ops() {
  std::vector<std::pair<std::string, Boxed>> all;
  for (const auto& op : kOps) {
    all.emplace_back(op.schema, op.kernels.plain);
    all.emplace_back(std::string("_triton") + op.schema, op.kernels.triton);
  }
  return all;
}

// The handles are never freed, so the ops stay for the life of the process. A second copy of the
// library finds them defined, and leaves them to the first.
bool register_ops() {
  TorchLibraryOpaque* library;
  if (aoti_torch_library_init_fragment("pe_kernels", "library.cpp", __LINE__, &library))
    return false;
  for (const auto& [schema, kernel] : all_ops()) {
    if (aoti_torch_library_def(library, schema.c_str())) return false;
  }
  for (const char* key : {"CPU", "CUDA"}) {
    if (aoti_torch_library_init_impl("pe_kernels", key, "library.cpp", __LINE__, &library))
      return false;
    for (const auto& [schema, kernel] : all_ops()) {
      const std::string name = schema.substr(0, schema.find('('));
      if (torch_library_impl(library, name.c_str(), kernel, kTargetVersion)) return false;
    }
  }
  pe_use_threads(torch_get_num_threads, torch_parallel_for);
  return true;
}

[[maybe_unused]] const bool kIsRegistered = register_ops();

}  // namespace

// One on each line, for Python to compare with its own.
PE_EXPORT const char* pe_schemas() {
  static const std::string schemas = [] {
    std::string text;
    for (const auto& [schema, kernel] : all_ops()) text += schema + "\n";
    return text;
  }();
  return schemas.c_str();
}

}  // namespace pe
