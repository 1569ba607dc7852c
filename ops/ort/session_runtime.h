// The session's output, allocator and threads, as a kernel sees them.
#pragma once

#include "core/op.h"
#include "ort/status.h"

namespace onnxshift::ort {

inline void* data_of(const OrtValue* value) {
  void* data = nullptr;
  check(GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  return data;
}

class SessionRuntime : public Runtime {
 public:
  SessionRuntime(OrtKernelContext* context, OrtAllocator* allocator)
      : context_(context), allocator_(allocator) {}

  void* allocate_output(const Shape& shape) override {
    checked_product(shape);
    OrtValue* output = nullptr;
    check(KernelContext_GetOutput(context_, 0, shape.data(), shape.size(), &output));
    require(output, "could not allocate an output of shape ", shape);
    return data_of(output);
  }

  // The arena lays the buffers of different threads side by side. Without a gap, a core's prefetcher keeps
  // taking lines that another core writes, which can cost all that the second thread gains.
  void* allocate(size_t bytes) override {
    constexpr size_t kGap = 4096;
    void* scratch = nullptr;
    check(AllocatorAlloc(allocator_, bytes + kGap, &scratch));
    require(scratch, "could not allocate ", bytes, " bytes of scratch");
    return scratch;
  }

  void release(void* scratch) noexcept override { succeeded(AllocatorFree(allocator_, scratch)); }

  void run_tasks(int64_t count, const std::function<void(int64_t)>& task) override {
    using Task = std::function<void(int64_t)>;
    void (*const call)(void*, size_t) = [](void* state, size_t index) {
      (*static_cast<Task*>(state))(index);
    };
    if (count > 0) check(KernelContext_ParallelFor(context_, call, count, 0, const_cast<Task*>(&task)));
  }

 protected:
  OrtKernelContext* context_;
  OrtAllocator* allocator_;
};

}  // namespace onnxshift::ort
