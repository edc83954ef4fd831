// Runs one block of a CUDA kernel on the host, with its barriers, shuffles and shared memory.
//
// A thread runs on a fiber until it has to wait. Then the first thread, in the block's order, that
// can go on does so. So a warp runs as far ahead of the others as it may, which shows a missing
// barrier. A block fails if any of its threads waits for one that never arrives.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define PE_IF_SANITIZED(call) call
#else
#define PE_IF_SANITIZED(call)
#endif

namespace pe {

// Where a fiber, or the scheduler, goes on. swapcontext makes a system call, which is most of the
// time of a kernel that shuffles, so only AddressSanitizer, which must see each switch, gets it.
struct Place {
  ucontext_t context{};
  void* jump[5];
  bool has_jump = false;

  [[gnu::noinline]] void go() {
    if (has_jump) __builtin_longjmp(jump, 1);
    setcontext(&context);
  }

  [[gnu::noinline]] void leave_for(Place& other) {
#if defined(__SANITIZE_ADDRESS__) || !defined(__x86_64__)
    swapcontext(&context, &other.context);
#else
    has_jump = true;
    if (!__builtin_setjmp(jump)) other.go();
#endif
  }
};

class HostBlock {
 public:
  static constexpr int kWarpSize = 32, kMaxThreads = 512;

  // `enter(t)` makes t the current thread. False if the threads did not all finish.
  bool run(const std::vector<int>& order, const std::function<void(int)>& enter,
           const std::function<void()>& kernel) {
    this->order = &order;
    this->enter = &enter;
    this->kernel = &kernel;
    started = finished = 0;
    memory.clear();
    for (const int t : order) threads[t].state = kNew;
    for (size_t fibers_in_use = 0;;) {
      Fiber* next = nullptr;
      for (size_t n = 0; n < started && !next; ++n) {
        if (threads[order[n]].state == kReady) next = resume(order[n]);
      }
      if (!next && started < order.size()) next = &fresh(fibers_in_use++);
      if (!next) return finished == order.size();
      running = next;
      PE_IF_SANITIZED(void* saved);
      PE_IF_SANITIZED(__sanitizer_start_switch_fiber(&saved, next->stack.get(), kStackBytes));
      scheduler.leave_for(*next);
      PE_IF_SANITIZED(__sanitizer_finish_switch_fiber(saved, nullptr, nullptr));
    }
  }

  void barrier() {
    threads[current].state = kAtBarrier;
    if (all_are(kAtBarrier, 0, order->size())) release(0, order->size());
    wait();
  }

  // The whole warp must make the same call.
  float shuffle_xor(float value, int mask) {
    const int first = current / kWarpSize * kWarpSize, end = first + kWarpSize;
    Thread& thread = threads[current];
    thread.state = kAtShuffle;
    thread.offered = value;
    thread.mask = mask;
    bool complete = end <= static_cast<int>(order->size()) && all_are(kAtShuffle, first, end);
    for (int t = first; complete && t < end; ++t) complete = threads[t].mask == mask;
    for (int t = first; complete && t < end; ++t) threads[t].received = threads[t ^ mask].offered;
    if (complete) release(first, end);
    wait();
    return thread.received;
  }

  // It starts out as NaNs, and is on the heap, where AddressSanitizer guards it.
  template <class T>
  T& shared() {
    static const char key = 0;
    std::vector<Line>& lines = memory[&key];
    if (lines.empty()) {
      lines.resize((sizeof(T) + sizeof(Line) - 1) / sizeof(Line));
      std::memset(lines.data(), 0xff, lines.size() * sizeof(Line));
    }
    return *reinterpret_cast<T*>(lines.data());
  }

  static HostBlock& get() {
    static thread_local HostBlock block;
    return block;
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10;
  enum State { kNew, kRunning, kAtBarrier, kAtShuffle, kReady, kDone };
  struct alignas(16) Line {
    char bytes[16];
  };
  struct Fiber : Place {
    std::unique_ptr<char[]> stack;
  };
  struct Thread {
    State state;
    Fiber* fiber;
    float offered, received;
    int mask;
  };

  bool all_are(State state, int first, int end) const {
    for (int t = first; t < end; ++t) {
      if (threads[t].state != state) return false;
    }
    return true;
  }

  void release(int first, int end) {
    for (int t = first; t < end; ++t) threads[t].state = kReady;
  }

  Fiber* resume(int t) {
    threads[t].state = kRunning;
    (*enter)(current = t);
    return threads[t].fiber;
  }

  Fiber& fresh(size_t index) {
    Fiber& fiber = fibers[index];
    if (!fiber.stack) fiber.stack.reset(new char[kStackBytes]);
    PE_IF_SANITIZED(__asan_unpoison_memory_region(fiber.stack.get(), kStackBytes));
    fiber.has_jump = false;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
    makecontext(&fiber.context, [] { get().run_threads(); }, 0);
    fiber.context.uc_stack = {};  // or AddressSanitizer forgets the stack's guards at each switch
    return fiber;
  }

  // One fiber serves thread after thread, as long as none of them waits.
  void run_threads() {
    arrive(nullptr);
    while (started < order->size()) {
      const int t = (*order)[started++];
      threads[t].fiber = running;
      resume(t);
      (*kernel)();
      threads[t].state = kDone;
      ++finished;
    }
    PE_IF_SANITIZED(__sanitizer_start_switch_fiber(nullptr, scheduler_stack, scheduler_bytes));
    scheduler.go();
  }

  void wait() {
    void* saved = nullptr;
    PE_IF_SANITIZED(__sanitizer_start_switch_fiber(&saved, scheduler_stack, scheduler_bytes));
    running->leave_for(scheduler);
    arrive(saved);
  }

  void arrive([[maybe_unused]] void* saved) {
    PE_IF_SANITIZED(__sanitizer_finish_switch_fiber(saved, &scheduler_stack, &scheduler_bytes));
  }

  const std::vector<int>* order;
  const std::function<void(int)>* enter;
  const std::function<void()>* kernel;
  size_t started, finished;
  int current;
  Thread threads[kMaxThreads];
  Fiber fibers[kMaxThreads];
  Fiber* running;
  Place scheduler;
  const void* scheduler_stack;
  size_t scheduler_bytes;
  std::map<const void*, std::vector<Line>> memory;
};

}  // namespace pe
