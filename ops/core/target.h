// Kernel sources are compiled once for each target: an instruction set, or the GPU.
//
// Code between ONNXSHIFT_TARGET_BEGIN and ONNXSHIFT_TARGET_END lands in the target's own namespace, and only
// that code may use the target's instructions. A pragma enables them, not a compiler flag, so the inline and
// standard-library functions that the linker merges across targets are always baseline code.
// Include every header before ONNXSHIFT_TARGET_BEGIN, and define no global with a constructor after it.
#pragma once

#ifndef ONNXSHIFT_TARGET
#define ONNXSHIFT_TARGET gpu
#define ONNXSHIFT_TARGET_IS_GPU
#endif

#define ONNXSHIFT_PRAGMA(text) _Pragma(#text)
#if defined(ONNXSHIFT_AVX512)
#define ONNXSHIFT_FEATURES "avx2,fma,f16c,bmi2,avx512f,avx512vl,avx512bw,avx512dq"
#elif defined(ONNXSHIFT_AVX2)
#define ONNXSHIFT_FEATURES "avx2,fma,f16c"
#endif

#if !defined(ONNXSHIFT_FEATURES)
#define ONNXSHIFT_ENABLE(features)
#define ONNXSHIFT_RESTORE
#elif defined(__clang__)
#define ONNXSHIFT_ENABLE(features) \
  ONNXSHIFT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ONNXSHIFT_RESTORE ONNXSHIFT_PRAGMA(clang attribute pop)
#else
#define ONNXSHIFT_ENABLE(features) ONNXSHIFT_PRAGMA(GCC push_options) ONNXSHIFT_PRAGMA(GCC target(features))
#define ONNXSHIFT_RESTORE ONNXSHIFT_PRAGMA(GCC pop_options)
#endif

#define ONNXSHIFT_TARGET_BEGIN ONNXSHIFT_ENABLE(ONNXSHIFT_FEATURES) namespace onnxshift::ONNXSHIFT_TARGET {
#define ONNXSHIFT_TARGET_END \
  }                          \
  ONNXSHIFT_RESTORE

#define ONNXSHIFT_INLINE inline __attribute__((always_inline))
#define ONNXSHIFT_LAMBDA __attribute__((always_inline))

// Marks the arithmetic that CPU and CUDA kernels share.
#ifdef __CUDACC__
#define ONNXSHIFT_SHARED __host__ __device__ __forceinline__
#else
#define ONNXSHIFT_SHARED ONNXSHIFT_INLINE
#endif
