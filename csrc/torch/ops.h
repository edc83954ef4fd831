// The ops' kernels. Each takes its arguments off the stack, checks them, allocates and launches.
//
// They take tensors of up to four dims, in the dtypes of the kernels, and refuse anything else with
// std::invalid_argument before they write. library.cpp has their schemas.
#pragma once

#include "stable_abi.h"

namespace pe::ops {

void embed(StableIValue* values);
void add(StableIValue* values);
void embed_backward(StableIValue* values);
void rope(StableIValue* values);
void rope_out(StableIValue* values);
void rope_backward(StableIValue* values);

}  // namespace pe::ops
