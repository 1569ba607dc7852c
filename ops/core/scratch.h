// Scratch memory from the host's allocator, and parallel loops that give each thread its own.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/op.h"

namespace onnxshift {

// Hands out uninitialized buffers, and frees them when it ends.
class Scratch {
 public:
  explicit Scratch(Runtime& runtime) : runtime_(runtime) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count, sizeof(T)));
  }
  void* take_bytes(int64_t count, int64_t size);
  // Ends the use of every buffer. Later calls get the same memory again, in the same order.
  void rewind() { taken_ = 0; }

 private:
  struct Buffer {
    void* data = nullptr;
    int64_t bytes = 0;
  };
  Runtime& runtime_;
  std::vector<Buffer> buffers_;
  size_t taken_ = 0;
};

// How many tasks keep this machine's cores evenly busy. The host does not say how many of them it uses.
int64_t wanted_tasks();
// The same for a job of about this many cycles, which may be too short for so many.
int64_t tasks_for(double cycles);

// Runs task(index, scratch) for each index below `count`, and rethrows the first exception.
// Callers never cut through a sum, so a result does not depend on the tasks or on the number of threads.
void parallel_for(Runtime& runtime, int64_t count, const std::function<void(int64_t, Scratch&)>& task);

// The same, for items too small to be a task each: `grain` of them make one.
void parallel_ranges(Runtime& runtime, int64_t count, int64_t grain,
                     const std::function<void(int64_t begin, int64_t end, Scratch&)>& task);

// Uninitialized, 64-byte-aligned memory that outlives a run.
template <class T>
class AlignedArray {
 public:
  AlignedArray() = default;
  explicit AlignedArray(int64_t count)
      : data_(static_cast<T*>(operator new(checked_product({count, sizeof(T)}), kAlignment))) {}
  T* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace onnxshift
