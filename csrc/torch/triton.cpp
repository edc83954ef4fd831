// The Triton backend. Each function hands its struct to Python, which launches the kernels.

#include "../interface.h"
#include "python.h"

namespace pe {
namespace {

struct Encode {
  Geometry g;
  Buffers io;
};

template <class Struct>
int launch(const char* function, const Struct& a, void* stream) {
  call_python(function, {reinterpret_cast<const char*>(&a), sizeof a}, stream);
  return kOk;
}

}  // namespace

PE_EXPORT const Backend* pe_triton_backend() {
  static const GpuFunctions gpu{
      [](const SortIds& a, void* stream) { return launch("sort_ids", a, stream); },
      [](const SortIds& a, void* stream) { return launch("narrow_ids", a, stream); },
      [](const SortIds& a, void* stream) { return launch("find_starts", a, stream); },
      [](void* stream) { return call_python("is_capturing", {}, stream); },
      []() -> int { return call_python("raise_any_fault", {}, nullptr); },
      nullptr,  // an error is thrown, and no status returned
  };
  const auto norm = [](const Norm& a, void* stream) { return launch("norm_rotate", a, stream); };
  static const Backend backend{
      "triton",
      [](const Geometry& g, const Buffers& io, void* stream) {
        return launch("encode", Encode{g, io}, stream);
      },
      [](const EmbedBackward& a, void* stream) { return launch("embed_backward", a, stream); },
      norm,
      norm,
      [](const Frequencies& a, void* stream) { return launch("convert_frequencies", a, stream); },
      [](const EmbedSum& a, void* stream) { return launch("embed_sum", a, stream); },
      &gpu,
      true,
  };
  return &backend;
}

}  // namespace pe
