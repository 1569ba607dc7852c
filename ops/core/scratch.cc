#include "core/scratch.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <list>
#include <mutex>
#include <thread>

namespace onnxshift {

Scratch::~Scratch() {
  for (const Buffer& buffer : buffers_) {
    if (buffer.data) runtime_.release(buffer.data);
  }
}

void* Scratch::take_bytes(int64_t count, int64_t size) {
  int64_t bytes;
  require(!__builtin_mul_overflow(count, size, &bytes), "scratch of ", count, " elements is too large");
  if (taken_ == buffers_.size()) buffers_.emplace_back();
  Buffer& buffer = buffers_[taken_++];
  if (!buffer.data || buffer.bytes < bytes) {
    if (buffer.data) runtime_.release(buffer.data);
    buffer = {};
    buffer = {runtime_.allocate(std::max<int64_t>(bytes, 1)), bytes};
  }
  return buffer.data;
}

namespace {

int64_t core_count() {
  static const int64_t count = std::clamp<int64_t>(std::thread::hardware_concurrency(), 2, 32);
  return count;
}

}  // namespace

int64_t wanted_tasks() { return std::max<int64_t>(2 * core_count(), 8); }

int64_t tasks_for(double cycles) {
  // Handing out a task can take a thousand cycles. Only long ones repay more than one for each core.
  constexpr double kShortest = 6e3, kLong = 150e3;
  const int64_t count = std::max(std::min<double>(cycles / kShortest, core_count()),
                                 std::min<double>(cycles / kLong, wanted_tasks()));
  return std::max<int64_t>(count / 2 * 2, 1);
}

void parallel_for(Runtime& runtime, int64_t count, const std::function<void(int64_t, Scratch&)>& task) {
  if (count == 1) {
    Scratch scratch(runtime);
    return task(0, scratch);
  }
  // The host names no worker, so each thread remembers the Scratch that it has in this loop. A lock for every
  // task would cost a microsecond where the cores share no cache.
  struct Held {
    uint64_t loop;
    Scratch* scratch;
  };
  static thread_local Held held{};
  static std::atomic<uint64_t> loops{0};
  const uint64_t loop = ++loops;
  std::list<Scratch> scratches;
  std::mutex mutex;
  std::exception_ptr error;
  std::atomic<bool> failed{false};
  runtime.run_tasks(count, [&](int64_t index) {
    if (failed.load(std::memory_order_relaxed)) return;
    try {
      if (held.loop != loop) {
        const std::lock_guard lock(mutex);
        held = {loop, &scratches.emplace_back(runtime)};
      }
      held.scratch->rewind();
      task(index, *held.scratch);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

void parallel_ranges(Runtime& runtime, int64_t count, int64_t grain,
                     const std::function<void(int64_t, int64_t, Scratch&)>& task) {
  grain = std::max<int64_t>(grain, 1);
  parallel_for(runtime, ceil_div(count, grain), [&](int64_t index, Scratch& scratch) {
    task(index * grain, std::min(count, (index + 1) * grain), scratch);
  });
}

}  // namespace onnxshift
