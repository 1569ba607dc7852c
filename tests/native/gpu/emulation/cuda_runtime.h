// The part of CUDA's language and runtime that the kernels and their test hosts use. See machine.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "core/half.h"
#include "machine.h"

#define CUDART_VERSION 0
#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;  // the kernels use one dimension
  constexpr dim3(unsigned count = 1) : x(count) {}
};
inline dim3 threadIdx, blockIdx;

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }
inline unsigned __float_as_uint(float value) { return onnxshift::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return onnxshift::bit_cast<float>(bits); }
template <class T>
T __ldg(const T* address) {
  return *address;
}
inline void __syncthreads() { emulation::meet_block(); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width) {
  emulation::expect(mask == ~0u && width > 0 && emulation::kWarp % width == 0,
                    "a shuffle's mask or width is wrong");
  struct Lane {
    T value, result;
    int from;
  } own{value, {}, int(threadIdx.x % emulation::kWarp) / width * width + source % width};
  if (emulation::device.defect == "shuffle") own.from ^= 1;
  emulation::meet_warp(
      [](void* const* lanes) {
        for (int n = 0; n < emulation::kWarp; ++n) {
          Lane& lane = *static_cast<Lane*>(lanes[n]);
          lane.result = static_cast<Lane*>(lanes[lane.from])->value;
        }
      },
      &own);
  return own.result;
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorStreamCaptureUnsupported,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice
};
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
constexpr unsigned cudaStreamNonBlocking = 1;
using cudaStream_t = struct CUstream_st*;
using cudaGraph_t = std::vector<std::function<void()>>*;
using cudaGraphExec_t = cudaGraph_t;

struct cudaFuncAttributes {
  int ptxVersion;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaMalloc(void** memory, size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, uint64_t flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable);

namespace emulation {
cudaError_t allow_shared(const void* kernel, int bytes);
int resident_blocks(const void* kernel, int threads, size_t shared_bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread);
}  // namespace emulation

template <class Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params), cudaFuncAttribute, int bytes) {
  return emulation::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Params>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Params)) {
  attributes->ptxVersion = emulation::device.architecture;
  return cudaSuccess;
}

template <class Params>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void (*kernel)(Params), int threads,
                                                          size_t shared_bytes) {
  *blocks = emulation::resident_blocks(reinterpret_cast<const void*>(kernel), threads, shared_bytes);
  return cudaSuccess;
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  static_assert(sizeof(Params) <= 4096 && std::is_trivially_copyable_v<Params>);
  return emulation::launch(*config, reinterpret_cast<const void*>(kernel), [=] { kernel(params); });
}
