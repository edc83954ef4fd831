// Converts learned frequencies to their tables. A thread takes one pair of one head.

#include "../frequencies.h"
#include "slices.cuh"

namespace pe {

PE_KERNEL convert_frequencies(PE_ARGUMENT Frequencies a) {
  const int64_t n = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (n < a.heads * a.num_freqs) convert_frequency(a, n / a.num_freqs, n % a.num_freqs);
}

int launch_convert_frequencies(const Frequencies& a, void* stream) {
  const Grid grid{divide_up(a.heads * a.num_freqs, kThreads), 1, kThreads, 1};
  return launch_grid(convert_frequencies, grid, stream, a);
}

}  // namespace pe
