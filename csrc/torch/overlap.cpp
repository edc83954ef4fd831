#include "overlap.h"

#include <algorithm>
#include <numeric>

namespace pe {
namespace {

constexpr int64_t kMaxTries = 10000;  // past them only contrived strides are left: they overlap

// A stride in bytes, and how many times it may be taken.
struct Step {
  int64_t stride, count;
};

class Steps {
 public:
  void add(Step step) { steps_[size_++] = step; }

  // One for each dim that is longer than 1, and one through an element's bytes.
  void add(const Tensor& x) {
    const int64_t itemsize = x.itemsize();
    for (int64_t d = 0; d < x.dim; ++d) {
      if (x.sizes[d] > 1) add({x.strides[d] * itemsize, x.sizes[d] - 1});
    }
    add({1, itemsize - 1});
  }

  int size() const { return size_; }
  const Step& operator[](int n) const { return steps_[n]; }

  // How far the first `count` of them go.
  int64_t reach(int count) const {
    int64_t total = 0;
    for (int n = 0; n < count; ++n) total += steps_[n].stride * steps_[n].count;
    return total;
  }

  // Shortest first.
  void sort() {
    for (int n = 1; n < size_; ++n) {
      for (int m = n; m > 0 && steps_[m].stride < steps_[m - 1].stride; --m) {
        std::swap(steps_[m], steps_[m - 1]);
      }
    }
  }

  // Whether they can add up to exactly `total`.
  bool can_sum(int64_t total) const {
    int64_t tries = 0;
    const Steps joined = this->joined();
    return joined.search(joined.size_, total, &tries);
  }

 private:
  // Sorted. A stride that leaves no gap after a shorter one only extends that one.
  Steps joined() const {
    Steps sorted = *this, result;
    sorted.sort();
    for (int n = 0; n < size_; ++n) {
      const Step step = sorted[n];
      if (step.stride == 0 || step.count == 0) continue;
      Step* const end = result.steps_ + result.size_;
      Step* const shorter = std::find_if(result.steps_, end, [=](Step each) {
        return step.stride % each.stride == 0 && step.stride <= each.stride * (each.count + 1);
      });
      if (shorter == end) {
        result.add(step);
      } else {
        shorter->count += step.count * (step.stride / shorter->stride);
      }
    }
    return result;
  }

  // With the first `count` steps, from the longest down. Where strides nest, each has few choices.
  bool search(int count, int64_t total, int64_t* tries) const {
    if (count == 0 || total < 0) return total == 0;
    // The longer strides may always leave more than the shorter ones can make up.
    for (int64_t n = count - 1, unit = 0; n >= 0; --n) {
      unit = std::gcd(unit, steps_[n].stride);
      if (total % unit > reach(n)) return false;
    }
    const Step step = steps_[count - 1];
    const int64_t first = divide_up(max(0, total - reach(count - 1)), step.stride);
    for (int64_t times = first; times <= min(step.count, total / step.stride); ++times) {
      if (++*tries > kMaxTries || search(count - 1, total - times * step.stride, tries))
        return true;
    }
    return false;
  }

  Step steps_[2 * (kMaxDims + 1)]{};
  int size_ = 0;
};

}  // namespace

bool overlaps(const Tensor& first, const Tensor& second) {
  if (!first || !second || first.numel() == 0 || second.numel() == 0) return false;
  const int64_t distance =
      reinterpret_cast<intptr_t>(second.data()) - reinterpret_cast<intptr_t>(first.data());
  // Stepping forward from the start of one and back from the end of the other must close the gap.
  Steps steps;
  steps.add(second);
  const int64_t gap = distance + steps.reach(steps.size());
  steps.add(first);
  return gap >= 0 && gap <= steps.reach(steps.size()) && steps.can_sum(gap);
}

bool overlaps_itself(const Tensor& x) {
  if (x.numel() == 0) return false;
  Steps steps;
  steps.add(x);
  steps.sort();
  for (int n = 0; n < steps.size(); ++n) {
    // Of two such elements, one is ahead in this dim, and they agree in the dims of longer strides.
    const int64_t gap = steps.reach(n) - steps[n].stride;
    if (steps[n].count == 0 || gap < 0) continue;
    Steps both_ways;
    both_ways.add({steps[n].stride, steps[n].count - 1});
    for (int m = 0; m < n; ++m) both_ways.add({steps[m].stride, 2 * steps[m].count});
    if (both_ways.can_sum(gap)) return true;
  }
  return false;
}

}  // namespace pe
