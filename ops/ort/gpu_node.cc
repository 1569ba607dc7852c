#include "ort/gpu_node.h"

#include "gpu/device.h"
#include "gpu/self_check.h"
#include "ort/session_runtime.h"
#include "simd/isa.h"

namespace onnxshift::ort {
namespace {

// Its kind, and its number among those of the kind.
std::pair<OrtMemoryInfoDeviceType, int> device_of(const OrtMemoryInfo* memory) {
  std::pair<OrtMemoryInfoDeviceType, int> device;
  MemoryInfoGetDeviceType(memory, &device.first);
  check(MemoryInfoGetId(memory, &device.second));
  return device;
}

class StreamRuntime final : public SessionRuntime {
 public:
  StreamRuntime(OrtKernelContext* context, OrtAllocator* allocator, const OrtMemoryInfo* memory)
      : SessionRuntime(context, allocator), memory_(memory) {
    check(KernelContext_GetGPUComputeStream(context, &queue_.stream));
    // A provider that does not tell gets exact products.
    void* value = nullptr;
    queue_.use_tf32 =
        succeeded(KernelContext_GetResource(context, kCudaResourceVersion, kUseTf32Resource, &value)) &&
        value;
  }

  // Scratch is released while its kernels are still queued. This call marks it as the stream's, and so the
  // arena keeps it from concurrent runs on other streams. The allocator alone would hand it to them.
  void* allocate(size_t bytes) override {
    void* scratch = nullptr;
    check(KernelContext_GetScratchBuffer(context_, memory_, bytes, &scratch));
    require(scratch, "could not allocate ", bytes, " bytes of scratch on the GPU");
    return scratch;
  }

  Queue queue() const override { return queue_; }

 private:
  const OrtMemoryInfo* memory_;
  Queue queue_;
};

}  // namespace

GpuNode::GpuNode(const Op& op, DType dtype, const OrtKernelInfo* info) : Node(op, dtype, info) {
  check(AllocatorGetInfo(allocator_.get(), &memory_));
  // There is no stream yet. The default one also follows the copies that brought the constants.
  load_runtime_ = std::make_unique<SessionRuntime>(nullptr, allocator_.get());
  gpu::self_check(op, dtype, chosen_isa().ops(), device_of(memory_).second, *load_runtime_);
  const Inputs constants = inputs(op.required_inputs(), [&](size_t index) {
    const OrtValue* value = constant_input(info, index);
    const OrtMemoryInfo* memory = memory_;
    if (value) check(GetTensorMemoryInfo(value, &memory));
    // A subgraph's constant can stay on another device until the subgraph runs.
    return device_of(memory) == device_of(memory_) ? value : nullptr;
  });
  kernel_->load(constants, *load_runtime_);
  gpu::finish(load_runtime_->queue());
}

void GpuNode::run(OrtKernelContext* context) {
  gpu::use_device(device_of(memory_).second);
  StreamRuntime runtime(context, allocator_.get(), memory_);
  kernel_->run(inputs(context), runtime);
}

}  // namespace onnxshift::ort
