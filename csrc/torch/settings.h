// The environment variables of the CPU backend, read at its first call.
#pragma once

#include "../interface.h"

namespace pe {

struct Settings {
  const Backend* cpu_backend;  // as PE_KERNELS_ISA caps it
  bool huge_pages;             // PE_KERNELS_HUGE_PAGES
};

// Throws std::invalid_argument for a value that is not allowed.
const Settings& settings();

}  // namespace pe
