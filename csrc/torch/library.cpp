// Registers the ops with torch when the library is loaded.
//
// They have no autograd. Python's ops of the same names, without the underscore, have it and call
// these. AOTInductor packages name them, so a schema may only gain arguments with defaults.

#include <string>

#include "../interface.h"
#include "ops.h"
#include "tensor.h"

namespace pe {
namespace {

#define PE_POSITIONS "Tensor? positions, Tensor? offsets, SymInt offset, str spec, int? seq_dim"
#define PE_ROWS                                                        \
  "Tensor? scales, Tensor? seed, Tensor? token_numbers, " PE_POSITIONS \
  ", float scale, float dropout"
#define PE_Q_AND_K                                                                            \
  "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? q_bias, Tensor? k_bias, " \
  "Tensor? frequencies, Tensor? cos, Tensor? sin"
#define PE_OPTIONS                                                                    \
  PE_POSITIONS                                                                        \
  ", float eps, float weight_offset, bool across_heads, bool norm, bool center, int " \
  "key_heads, bool grouped"
#define PE_ROPE PE_Q_AND_K ", " PE_OPTIONS ", bool inverse"

template <void (*kKernel)(StableIValue*)>
void boxed(StableIValue* values, uint64_t, uint64_t) {
  kKernel(values);
}

constexpr struct {
  const char* schema;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
} kOps[] = {
    {"_embed(Tensor ids, Tensor weight, Tensor? table, " PE_ROWS
     ", int? padding_idx, bool encode_padding) -> Tensor",
     boxed<ops::embed>},
    {"_add(Tensor x, Tensor? table, " PE_ROWS ") -> Tensor", boxed<ops::add>},
    {"_embed_backward(Tensor ids, Tensor grad, " PE_ROWS
     ", SymInt? padding_idx, SymInt num_rows, ScalarType dtype) -> Tensor",
     boxed<ops::embed_backward>},
    {"_rope(" PE_ROPE ") -> (Tensor, Tensor?)", boxed<ops::rope>},
    {"_rope_out(" PE_ROPE ", bool out_is_new, Tensor(a!)[] out) -> ()", boxed<ops::rope_out>},
    {"_rope_backward(" PE_Q_AND_K ", Tensor? q_grad, Tensor? k_grad, Tensor? v_grad, " PE_OPTIONS
     ", bool[] output_mask) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
     boxed<ops::rope_backward>},
};

// The handles are never freed, so the ops stay for the life of the process. A second copy of the
// library finds them defined, and leaves them to the first.
bool register_ops() {
  TorchLibraryOpaque* library;
  if (aoti_torch_library_init_fragment("pe_kernels", "library.cpp", __LINE__, &library))
    return false;
  for (const auto& op : kOps) {
    if (aoti_torch_library_def(library, op.schema)) return false;
  }
  for (const char* key : {"CPU", "CUDA"}) {
    if (aoti_torch_library_init_impl("pe_kernels", key, "library.cpp", __LINE__, &library))
      return false;
    for (const auto& op : kOps) {
      const std::string schema = op.schema, name = schema.substr(0, schema.find('('));
      if (torch_library_impl(library, name.c_str(), op.kernel, kTargetVersion)) return false;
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
    for (const auto& op : kOps) text += op.schema + std::string("\n");
    return text;
  }();
  return schemas.c_str();
}

}  // namespace pe
