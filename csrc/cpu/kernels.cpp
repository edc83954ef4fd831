// Compiled once per instruction set, with PE_ISA set to its name.

#include "kernels.h"

#include "encode.h"
#include "norm_rotate.h"
#include "sum_rows.h"

#define PE_QUOTE(name) #name
#define PE_JOIN(a, b) a##b
#define PE_DEFINE(isa) \
  const Kernels PE_JOIN(kernels_, isa) { PE_QUOTE(isa), encode, sum_rows, norm_rotate, sum_weights }

namespace pe {
PE_DEFINE(PE_ISA);
}
