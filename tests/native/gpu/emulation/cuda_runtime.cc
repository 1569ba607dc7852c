// Work runs when it is queued, unless a graph captures it. A call that CUDA would refuse is refused.
#include "cuda_runtime.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "guarded_host.h"

struct CUstream_st {};

namespace {

using emulation::device;

thread_local int current_device = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local cudaStream_t captured_stream = nullptr;
thread_local cudaGraph_t captured_graph = nullptr;

std::mutex allowance_mutex;
std::map<const void*, size_t> shared_allowance;

onnxshift::testing::GuardedHost device_memory({});

cudaError_t enqueue(cudaStream_t stream, const std::function<void()>& work) {
  if (captured_graph && stream != captured_stream) return cudaErrorStreamCaptureUnsupported;
  captured_graph ? captured_graph->push_back(work) : work();
  return cudaSuccess;
}

size_t allowed_shared(const void* kernel) {
  const std::lock_guard lock(allowance_mutex);
  return shared_allowance.try_emplace(kernel, 48 * 1024).first->second;
}

bool may_allocate() { return !captured_graph || thread_mode == cudaStreamCaptureModeRelaxed; }

}  // namespace

cudaError_t emulation::allow_shared(const void* kernel, int bytes) {
  if (bytes > device.shared_limit) return cudaErrorInvalidValue;
  const std::lock_guard lock(allowance_mutex);
  shared_allowance[kernel] = bytes;
  return cudaSuccess;
}

// Registers are not modelled. The system takes a kilobyte of shared memory for each block.
int emulation::resident_blocks(const void* kernel, int threads, size_t shared_bytes) {
  if (shared_bytes > allowed_shared(kernel)) return 0;
  return std::min<int>(2048 / threads, (device.shared_limit + 1024) / (shared_bytes + 1024));
}

cudaError_t emulation::launch(const cudaLaunchConfig_t& config, const void* kernel,
                              const std::function<void()>& thread) {
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  const size_t bytes = config.dynamicSmemBytes;
  if (blocks < 1 || blocks >= 1u << 31 || threads < 1 || threads > 1024 || bytes > allowed_shared(kernel)) {
    return cudaErrorInvalidValue;
  }
  if (device.defect == "no-code") return cudaErrorNoKernelImageForDevice;
  if (device.defect == "lost-work") return cudaSuccess;
  if (const int status = on_launch ? on_launch(config.stream) : 0) return cudaError_t(status);
  return enqueue(config.stream, [=] { run_grid(blocks, threads, bytes, thread); });
}

const char* cudaGetErrorString(cudaError_t status) {
  const char* const names[] = {"no error", "invalid argument", "not permitted during a capture",
                               "the driver is too old", "no kernel image for this device"};
  return names[status];
}

cudaError_t cudaGetDevice(int* number) {
  if (device.defect == "old-driver") return cudaErrorInsufficientDriver;
  return *number = current_device, cudaSuccess;
}
cudaError_t cudaSetDevice(int number) { return current_device = number, cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? device.multiprocessors : device.shared_limit;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return *stream = new CUstream_st, cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) {
  return captured_graph ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (!may_allocate()) return cudaErrorStreamCaptureUnsupported;
  return *memory = device_memory.allocate(bytes), cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  if (!may_allocate()) return cudaErrorStreamCaptureUnsupported;
  return device_memory.release(memory), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(to, value, bytes); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream || captured_graph) return cudaErrorStreamCaptureUnsupported;
  captured_stream = stream;
  captured_graph = new std::vector<std::function<void()>>;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  return *graph = std::exchange(captured_graph, nullptr), cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, uint64_t) {
  return *executable = new std::vector(*graph), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  for (const auto& work : *executable) work();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return delete executable, cudaSuccess; }
