// An encoding, decoded from the string that pe_kernels/core/spec.py writes and explains.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "tensor.h"

namespace pe {

constexpr int64_t kMaxWidth = 65536;

struct Spec {
  Kind kind = kNone;
  int64_t dim = 0;               // the channels that its blocks cover
  std::optional<int64_t> start;  // of a partial rotation
  double length = 1;             // of a normalized encoding
  int64_t num_axes = 0;          // 0 where positions have no dim of axes
  bool unit_gain = true;
  Source source = kFromSpec;
  double gain = 1;                // of learned frequencies
  std::vector<Segment> segments;  // of a rotation, counted from `start`
  int64_t num_freqs = 0;          // padded to whole vectors, on any instruction set
  std::vector<uint32_t> freqs;    // the frequency table, if the spec is the source

  // Throws std::invalid_argument for a string that describes no encoding.
  explicit Spec(std::string_view text);

  void check_width(const Tensor& x) const;
  // The first channel that rotates, in a row of `width`.
  int64_t first_channel(int64_t width) const {
    return start && *start < 0 ? *start + width : start.value_or(0);
  }
  // Sets what follows from the encoding, for rows of this type and width that rotate from `first`.
  void describe(Geometry* g, Type type, int64_t width, int64_t first) const;
};

// frac(frequency / (2 pi)) * 2^64, rounded.
uint64_t phase_increment(double frequency);

}  // namespace pe
