// The only place that launches a kernel. A launch neither waits nor allocates, so a graph can capture it.
#pragma once

#include <cuda_runtime.h>

#include <limits>

#include "core/op.h"

// A kernel takes one struct, which stays in constant memory however it is indexed.
#define ONNXSHIFT_KERNEL(threads, least_blocks) __global__ void __launch_bounds__(threads, least_blocks)
#define ONNXSHIFT_DEVICE __device__ __forceinline__

namespace onnxshift::gpu {

constexpr int kWarp = 32;
constexpr int kThreads = 256;            // in a block, unless a kernel says otherwise
constexpr int kPlainShared = 48 * 1024;  // the bytes that a block gets without asking

alignas(128) extern __shared__ unsigned char shared_memory[];

// Throws unless the call succeeded.
void check(cudaError_t status);
int device_attribute(cudaDeviceAttr attribute);
inline int shared_limit() { return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

struct Grid {
  int64_t blocks;
  int threads = kThreads, shared_bytes = 0;

  // One thread an item: see `item_index`.
  static Grid of_items(int64_t count) { return {ceil_div(count, kThreads)}; }
};

ONNXSHIFT_DEVICE int64_t item_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

template <class Params>
void allow_shared(void (*kernel)(Params), int bytes) {
  if (bytes <= kPlainShared) return;
  // Always the most, so that threads launching different sizes do not undo each other.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit()));
}

// How many blocks of this kernel the whole device holds at once.
template <class Params>
int resident_blocks(void (*kernel)(Params), int threads, int shared_bytes) {
  allow_shared(kernel, shared_bytes);
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return blocks * device_attribute(cudaDevAttrMultiProcessorCount);
}

template <class Params>
void launch(void (*kernel)(Params), const Grid& grid, const Queue& queue, const Params& params) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= std::numeric_limits<int>::max(), "the output is too large for one CUDA launch");
  allow_shared(kernel, grid.shared_bytes);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, params));
}

}  // namespace onnxshift::gpu
