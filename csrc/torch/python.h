// Calls a Python function from an op, on any thread.
#pragma once

#include <string_view>

namespace pe {

// Gives bool(pe_kernels.ops.triton_backend.<function>(bytes, stream)). A Python exception becomes a
// std::runtime_error.
bool call_python(const char* function, std::string_view bytes, void* stream);

}  // namespace pe
