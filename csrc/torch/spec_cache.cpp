#include "spec_cache.h"

#include <pthread.h>

#include <functional>
#include <map>
#include <stdexcept>

namespace pe {
namespace {

constexpr size_t kCapacity = 256;

struct Cache {
  struct Entry {
    std::shared_ptr<CachedSpec> spec;
    uint64_t last_use;
  };

  std::mutex mutex;
  std::map<std::string, Entry, std::less<>> entries;
  uint64_t uses = 0;

  // Returns what it has dropped, so that GPU memory is freed outside the lock.
  std::shared_ptr<CachedSpec> evict() {
    auto oldest = entries.end();
    size_t count = 0;
    for (auto each = entries.begin(); each != entries.end(); ++each) {
      if (each->second.spec->is_captured()) continue;
      if (count++ == 0 || each->second.last_use < oldest->second.last_use) oldest = each;
    }
    return count > kCapacity ? entries.extract(oldest).mapped().spec : nullptr;
  }
};

// Never destroyed: at exit, CUDA may be gone already.
Cache& cache = *new Cache;

// Or a child process could inherit the lock from a thread that it does not have.
[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] { cache.mutex.lock(); }, [] { cache.mutex.unlock(); }, [] { cache.mutex.unlock(); });

}  // namespace

CachedSpec::~CachedSpec() {
  if (!is_captured_) return;
  for (Copy& copy : copies_) copy.table.release();  // one thread captured what another evicted
}

const uint32_t* CachedSpec::freqs_on(const Device& device, const Tensor& beside) {
  if (device.index < 0 || freqs.empty()) return freqs.data();
  const bool is_capturing = device.is_capturing();
  const std::lock_guard lock(mutex_);
  for (const Copy& copy : copies_) {
    if (copy.table.device_index != device.index) continue;
    if (is_capturing) is_captured_ = true;  // so it is never freed, and any stream's copy will do
    if (is_capturing || copy.stream == device.stream) {
      return static_cast<const uint32_t*>(copy.table.data());
    }
  }
  if (is_capturing) {
    throw std::runtime_error(
        "an encoding must be called once before a CUDA graph captures it, and in the same way: "
        "move and cos_sin may each need constants of their own");
  }
  copies_.push_back({device.stream, device.upload(freqs, beside)});
  return static_cast<const uint32_t*>(copies_.back().table.data());
}

std::shared_ptr<CachedSpec> find_spec(std::string_view text) {
  {
    const std::lock_guard lock(cache.mutex);
    if (const auto found = cache.entries.find(text); found != cache.entries.end()) {
      found->second.last_use = ++cache.uses;
      return found->second.spec;
    }
  }
  std::shared_ptr<CachedSpec> spec(new CachedSpec(text)), evicted;
  const std::lock_guard lock(cache.mutex);
  spec = cache.entries.emplace(text, Cache::Entry{spec, ++cache.uses}).first->second.spec;
  evicted = cache.evict();
  return spec;
}

}  // namespace pe
