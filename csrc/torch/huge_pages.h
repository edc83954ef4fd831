// Faulting in a fresh output 4 KB at a time costs more than computing it.
#pragma once

#include "tensor.h"

namespace pe {

// Asks Linux for huge pages under a new CPU tensor, while it is written. The advice is then taken
// back, or it would hold for whatever the allocator puts there next. Linux can only replace advice,
// so memory that may have some already is left alone.
class HugePages {
 public:
  explicit HugePages(const Tensor& fresh);
  HugePages(const HugePages&) = delete;
  ~HugePages();

 private:
  char* begin_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace pe
