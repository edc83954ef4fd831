// Whether strided tensors share memory, exactly: slices of one projection interleave and do not.
//
// pe_kernels/ops/rope/footprints.py decides the same for traced tensors, and for the other
// backends.
#pragma once

#include "tensor.h"

namespace pe {

bool overlaps(const Tensor& first, const Tensor& second);
bool overlaps_itself(const Tensor& x);

}  // namespace pe
