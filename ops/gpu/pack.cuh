// Element types on the device, and the 16-byte pack in which kernels move them.
#pragma once

#include <cuda_fp16.h>
#include <cuda_pipeline.h>

#include "core/tensor.h"
#include "gpu/launch.cuh"

namespace onnxshift::gpu {

// The type that a kernel computes in. A conversion between the two is a cast.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `visit` with a value of the type that `dtype` has on the device.
template <class Visit>
void with_device_type(DType dtype, Visit&& visit) {
  with_stored_type(dtype, [&](auto stored) {
    visit(std::conditional_t<std::is_same_v<decltype(stored), Half>, __half, decltype(stored)>{});
  });
}

constexpr int kPackBytes = 16;
template <class T>
constexpr int kLanes = kPackBytes / sizeof(T);

inline bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % kPackBytes == 0; }

// `N` elements in one access.
template <class T, int N = kLanes<T>>
struct alignas(sizeof(T) * N) Pack {
  T items[N];

  ONNXSHIFT_DEVICE Real<T> operator[](int lane) const { return Real<T>(items[lane]); }
  static ONNXSHIFT_DEVICE Pack of(const Real<T> (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int lane = 0; lane < N; ++lane) pack.items[lane] = T(values[lane]);
    return pack;
  }
};

// Two halves a word, or else each takes a register of its own.
template <>
struct alignas(kPackBytes) Pack<__half> {
  uint32_t words[4];

  ONNXSHIFT_DEVICE float operator[](int lane) const {
    const __half2 pair = *reinterpret_cast<const __half2*>(&words[lane / 2]);
    return lane % 2 ? __high2float(pair) : __low2float(pair);
  }
  static ONNXSHIFT_DEVICE Pack of(const float (&values)[8]) {
    Pack pack;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const __half2 pair = __floats2half2_rn(values[2 * word], values[2 * word + 1]);
      pack.words[word] = *reinterpret_cast<const uint32_t*>(&pair);
    }
    return pack;
  }
};

// Starts copying a pack from global to shared memory, past the registers.
ONNXSHIFT_DEVICE void start_copy(void* to, const void* from) {
  __pipeline_memcpy_async(to, from, kPackBytes);
}

// A barrier, after which every thread sees the copies that any of them started.
ONNXSHIFT_DEVICE void finish_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

}  // namespace onnxshift::gpu
