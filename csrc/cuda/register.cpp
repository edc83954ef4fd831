// Loading the CUDA library gives its backend to the ops, which are in the CPU library.

#include "../interface.h"

namespace pe {

PE_EXPORT int64_t pe_interface_checksum() { return PE_INTERFACE_CHECKSUM; }

__attribute__((constructor)) static void register_backend() {
  pe_set_cuda_backend(pe_cuda_backend(), PE_INTERFACE_CHECKSUM);
}

}  // namespace pe
