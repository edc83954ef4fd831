// Compiled once per instruction set, with PE_ISA set to its name.

#include "kernels.h"

#include "embed_backward.h"
#include "embed_sum.h"
#include "encode.h"
#include "norm_rotate.h"

#define PE_QUOTE(name) #name
#define PE_JOIN(a, b) a##b
#define PE_DEFINE(isa)                                                          \
  const Kernels PE_JOIN(kernels_, isa) {                                        \
    PE_QUOTE(isa), encode, embed_backward, norm_rotate, sum_partials, embed_sum \
  }

namespace pe {
PE_DEFINE(PE_ISA);
}
