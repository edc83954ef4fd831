// The ops' kernels. Each takes its arguments off the stack, checks them, allocates and launches.
//
// They take tensors of up to four dims, in the dtypes of the kernels, and refuse anything else with
// std::invalid_argument before they write. library.cpp has their schemas.
#pragma once

#include "stable_abi.h"

namespace pe {

// Those that serve a call on a GPU.
enum class GpuKernels { kCuda, kTriton };

}  // namespace pe

namespace pe::ops {

void embed(StableIValue* values, GpuKernels);
void add(StableIValue* values, GpuKernels);
void embed_backward(StableIValue* values, GpuKernels);
void embed_sum(StableIValue* values, GpuKernels);
void embed_sum_backward(StableIValue* values, GpuKernels);
void rope(StableIValue* values, GpuKernels);
void rope_out(StableIValue* values, GpuKernels);
void rope_backward(StableIValue* values, GpuKernels);

}  // namespace pe::ops
