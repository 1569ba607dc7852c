// The CUDA kernels as a target of the driver, on a GPU or on the emulation.
//
// A kernel is loaded before its first run, as in a session. A reversed run is captured in a graph, which
// fails if the kernel waits, allocates or leaves its stream, and no tensor of that run is aligned.
#include <cuda_runtime.h>

#include <map>

#include "gpu/device.h"
#include "host.h"

namespace onnxshift::testing {
namespace {

bool use_tf32 = false;

void must(cudaError_t status) {
  if (status != cudaSuccess) fault(cudaGetErrorString(status));
}

class DeviceHost final : public Host {
 public:
  explicit DeviceHost(const Conditions& conditions) : conditions_(conditions) {
    must(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }

  ~DeviceHost() override {
    if (held_ != (output != nullptr)) fault("the kernel leaked scratch");
    must(cudaStreamSynchronize(stream_));
    for (void* buffer : buffers_) must(cudaFree(buffer));
    must(cudaStreamDestroy(stream_));
  }

  const void* upload(const std::string& bytes) override {
    void* buffer = place(bytes.size(), true);
    must(cudaMemcpyAsync(buffer, bytes.data(), bytes.size(), cudaMemcpyDefault, stream_));
    must(cudaStreamSynchronize(stream_));
    return buffer;
  }

  std::string download(const void* buffer, size_t bytes) override {
    std::string copy(bytes, 0);
    must(cudaMemcpyAsync(copy.data(), buffer, bytes, cudaMemcpyDefault, stream_));
    must(cudaStreamSynchronize(stream_));
    return copy;
  }

  void* allocate(size_t bytes) override {
    if (allocations_++ == conditions_.failing_allocation) throw std::bad_alloc();
    void* buffer = place(bytes, !output && !output_shape.empty());
    must(cudaMemsetAsync(buffer, conditions_.reversed ? 0x7b : 0xff, bytes, stream_));
    ++held_;
    return buffer;
  }

  // An arena would lend it to the next kernel on the stream.
  void release(void* scratch) noexcept override {
    must(cudaMemsetAsync(scratch, 0xff, sizes_.at(scratch), stream_));
    --held_;
  }

  void run_tasks(int64_t, const std::function<void(int64_t)>&) override {
    fault("a GPU kernel used threads");
  }
  Queue queue() const override { return {stream_, use_tf32}; }

  void run(Kernel& kernel, const Inputs& inputs) {
    if (!conditions_.reversed) return kernel.run(inputs, *this);
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    std::exception_ptr error;
    must(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    try {
      kernel.run(inputs, *this);
    } catch (...) {
      error = std::current_exception();
    }
    must(cudaStreamEndCapture(stream_, &graph));
    must(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    must(cudaGraphLaunch(executable, stream_));
    must(cudaStreamSynchronize(stream_));
    must(cudaGraphExecDestroy(executable));
    must(cudaGraphDestroy(graph));
    if (error) std::rethrow_exception(error);
  }

 private:
  void* place(size_t bytes, bool tensor) {
    const size_t element = is_floating(dtype) ? size_of(dtype) : sizeof(float);  // 8-bit ops read float32 too
    const size_t shift = tensor && conditions_.reversed ? element : 0;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // stands for an arena that has the memory
    must(cudaThreadExchangeStreamCaptureMode(&mode));
    must(cudaMalloc(&buffers_.emplace_back(), std::max<size_t>(shift + bytes, 1)));
    must(cudaThreadExchangeStreamCaptureMode(&mode));
    void* buffer = static_cast<char*>(buffers_.back()) + shift;
    sizes_[buffer] = bytes;
    return buffer;
  }

  const Conditions conditions_;
  cudaStream_t stream_;
  std::vector<void*> buffers_;
  std::map<void*, size_t> sizes_;
  int64_t allocations_ = 0, held_ = 0;
};

class HostedKernel final : public Kernel {
 public:
  explicit HostedKernel(std::unique_ptr<Kernel> kernel) : kernel_(std::move(kernel)) {}

  void run(const Inputs& inputs, Runtime& runtime) override {
    if (!loader_) {
      Inputs constants = inputs;
      for (Tensor& input : constants) input = input.constant ? input : Tensor{nullptr, input.dtype};
      kernel_->load(constants, loader_.emplace(Conditions{}));
      gpu::finish(loader_->queue());
    }
    static_cast<DeviceHost&>(runtime).run(*kernel_, inputs);
  }

 private:
  std::optional<DeviceHost> loader_;
  std::unique_ptr<Kernel> kernel_;
};

// An Op holds a plain function, so each needs one of its own.
template <size_t Index = 0>
std::vector<Op> hosted(std::vector<Op> ops) {
  if constexpr (Index < 32) {
    if (Index == ops.size()) return ops;
    ops[Index].make_kernel = [](const Attributes& attributes) -> std::unique_ptr<Kernel> {
      return std::make_unique<HostedKernel>(gpu::ops()[Index].make_kernel(attributes));
    };
    return hosted<Index + 1>(std::move(ops));
  }
  fault("there are too many ops");
}

// The oldest device has the least shared memory, no TF32 though the host allows it, and too few
// multiprocessors to split the depth. It also shuffles its threads.
template <bool Tf32, bool Oldest = false>
std::vector<Op> ops() {
  use_tf32 = Tf32;
#ifdef ONNXSHIFT_EMULATED
  emulation::device = Oldest ? emulation::Device{75, 0, 64 * 1024} : emulation::Device{};
#endif
  return hosted(gpu::ops());
}

}  // namespace

std::vector<Isa> targets() {
  return {
      {"strict", ops<false>},
#ifndef ONNXSHIFT_FUZZED  // the fuzzer demands float32's precision
      {"tf32", ops<true>},
#endif
#ifdef ONNXSHIFT_EMULATED
      {"oldest", ops<true, true>},
#endif
  };
}

std::unique_ptr<Host> make_host(const Conditions& conditions) {
#ifdef ONNXSHIFT_EMULATED
  using emulation::Order;
  const bool shuffled = emulation::device.architecture == 75;
  emulation::device.order = shuffled              ? Order::kShuffled
                            : conditions.reversed ? Order::kBackward
                                                  : Order::kForward;
#endif
  return std::make_unique<DeviceHost>(conditions);
}

}  // namespace onnxshift::testing
