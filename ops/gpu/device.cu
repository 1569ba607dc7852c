#include "gpu/device.h"
#include "gpu/launch.cuh"

namespace onnxshift::gpu {
namespace {

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

}  // namespace

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error("CUDA: " + to_text(cudaGetErrorString(status)));
}

int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

void use_device(int device) {
  if (current_device() != device) check(cudaSetDevice(device));
}

void finish(const Queue& queue) { check(cudaStreamSynchronize(static_cast<cudaStream_t>(queue.stream))); }

void copy_and_finish(void* to, const void* from, size_t bytes, const Queue& queue) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(queue.stream)));
  finish(queue);
}

std::string describe_build() {
  return "{\"toolkit\": \"" + to_text(CUDART_VERSION / 1000) + "." + to_text(CUDART_VERSION % 1000 / 10) +
         "\", \"architectures\": \"" ONNXSHIFT_ARCHITECTURES "\"}";
}

}  // namespace onnxshift::gpu
