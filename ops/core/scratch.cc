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

int64_t wanted_tasks() {
  static const int64_t count = std::clamp<int64_t>(2 * std::thread::hardware_concurrency(), 8, 64);
  return count;
}

void parallel_for(Runtime& runtime, int64_t count, const std::function<void(int64_t, Scratch&)>& task) {
  // The host names no worker, so a task borrows an idle Scratch. It is most often the one that the same
  // thread has just put back, which is still in that core's cache.
  std::list<Scratch> idle;
  std::mutex mutex;
  std::exception_ptr error;
  std::atomic<bool> failed{false};
  runtime.run_tasks(count, [&](int64_t index) {
    if (failed.load(std::memory_order_relaxed)) return;
    try {
      std::list<Scratch> borrowed;
      {
        const std::lock_guard lock(mutex);
        if (idle.empty()) idle.emplace_front(runtime);
        borrowed.splice(borrowed.begin(), idle, idle.begin());
      }
      borrowed.front().rewind();
      task(index, borrowed.front());
      const std::lock_guard lock(mutex);
      idle.splice(idle.begin(), borrowed);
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
