// Runs one call of the CPU kernel that its argument names, for processors that Python is not on.
//
// In: blobs, each a size, an offset and the bytes. They are the options, the sizes, the buffers,
// and then the storage for each field of the buffers, empty where it has none. Out: the status,
// then those storages again.

#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "arguments.h"

std::vector<std::vector<char>> blobs;

template <class Options, class Sizes, class Buffers>
int run(int (*kernel)(const Options*, const Sizes*, const Buffers*, const pe::Target*)) {
  const pe::Target target{};
  return kernel(reinterpret_cast<Options*>(blobs[0].data()),
                reinterpret_cast<Sizes*>(blobs[1].data()),
                reinterpret_cast<Buffers*>(blobs[2].data()), &target);
}

int main(int, char** arguments) {
  constexpr size_t kStructs = 3;
  for (int64_t place[2]; fread(place, 8, 2, stdin) == 2;) {
    std::vector<char>& blob = blobs.emplace_back(place[0]);
    if (fread(blob.data(), 1, blob.size(), stdin) != blob.size()) return 1;
    if (blobs.size() > kStructs && !blob.empty()) {
      const char* const address = blob.data() + place[1];
      std::memcpy(blobs[2].data() + 8 * (blobs.size() - 1 - kStructs), &address, 8);
    }
  }
  const std::string name = arguments[1];
  int64_t status;
  if (name == "encode") {
    status = run(pe::pe_encode);
  } else if (name == "sum_rows") {
    status = run(pe::pe_sum_rows);
  } else if (name == "norm_rotate") {
    status = run(pe::pe_norm_rotate);
  } else if (name == "norm_rotate_backward") {
    status = run(pe::pe_norm_rotate_backward);
  } else {
    return 2;
  }
  fwrite(&status, 8, 1, stdout);
  for (size_t i = kStructs; i < blobs.size(); ++i) {
    fwrite(blobs[i].data(), 1, blobs[i].size(), stdout);
  }
}
