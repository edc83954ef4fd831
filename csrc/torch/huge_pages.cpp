#include "huge_pages.h"

#include <sys/mman.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "settings.h"

namespace pe {

#ifdef MADV_HUGEPAGE

namespace {

constexpr int64_t kHugePage = 2 << 20;

// Calls `matches` with each line of a file until it returns true.
template <class Matches>
bool has_line(const char* path, Matches matches) {
  std::FILE* const file = std::fopen(path, "re");
  if (!file) return false;
  bool found = false;
  for (char line[4352]; !found && std::fgets(line, sizeof line, file);) found = matches(line);
  std::fclose(file);
  return found;
}

bool are_given_on_request() {
  return has_line("/sys/kernel/mm/transparent_hugepage/enabled",
                  [](const char* line) { return std::strstr(line, "[madvise]") != nullptr; });
}

// Torch's allocator, glibc's and jemalloc can each be told to. An untouched allocation shows it.
bool allocator_asks(const Tensor& beside) {
  const Tensor sample = beside.new_empty({16 * kHugePage / 4}, kFloat32);
  const uintptr_t middle = reinterpret_cast<uintptr_t>(sample.data()) + 8 * kHugePage;
  bool is_inside = false, asks = false;
  has_line("/proc/self/smaps", [&](const char* line) {
    if (uintptr_t begin, end; std::sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &begin, &end) == 2) {
      is_inside = begin <= middle && middle < end;
    }
    if (!is_inside || std::strncmp(line, "VmFlags:", 8) != 0) return false;
    asks = std::strstr(line, " hg");
    return true;
  });
  return asks;
}

bool is_resident(char* page) {
  unsigned char state = 0;
  return mincore(page, 1, &state) == 0 && (state & 1);
}

}  // namespace

HugePages::HugePages(const Tensor& fresh) {
  if (!fresh || fresh.numel() < kHugePage / 4 || !fresh.is_cpu()) return;
  char* const data = static_cast<char*>(fresh.mutable_data());
  const int64_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  const int64_t bytes = (fresh.span() * fresh.itemsize() - skipped) / kHugePage * kHugePage;
  if (bytes <= 0) return;
  static const bool must_ask =
      settings().huge_pages && are_given_on_request() && !allocator_asks(fresh);
  // Memory that is used again has its pages already, and maybe the advice of its last user.
  if (!must_ask || is_resident(data + skipped + bytes - kHugePage)) return;
  begin_ = data + skipped;
  bytes_ = bytes;
  madvise(begin_, bytes_, MADV_HUGEPAGE);
}

HugePages::~HugePages() {
  if (bytes_) madvise(begin_, bytes_, MADV_NOHUGEPAGE);
}

#else

HugePages::HugePages(const Tensor&) {}
HugePages::~HugePages() {}

#endif

}  // namespace pe
