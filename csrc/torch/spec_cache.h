// Decodes each spec once, and keeps its frequency table for each stream that uses it.
#pragma once

#include <atomic>
#include <mutex>

#include "device.h"
#include "spec.h"

namespace pe {

class CachedSpec : public Spec {
 public:
  using Spec::Spec;
  ~CachedSpec();

  // The frequency table, for a launch on the device's stream that reads `beside`.
  const uint32_t* freqs_on(const Device& device, const Tensor& beside);

  // A CUDA graph replays with raw addresses, and nothing tells us when the last one is gone.
  bool is_captured() const { return is_captured_; }

 private:
  // Each stream has its own, so that freeing one never waits for the device.
  struct Copy {
    void* stream;
    Tensor table;
  };

  std::mutex mutex_;
  std::vector<Copy> copies_;
  std::atomic<bool> is_captured_{false};
};

// The cache holds the 256 specs that were used last, and all that a graph has captured.
std::shared_ptr<CachedSpec> find_spec(std::string_view text);

}  // namespace pe
