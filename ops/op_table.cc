// Every op, once. This file is compiled for each instruction set and for CUDA, and a kernel's name means the
// class in that target's namespace.
#include "core/op.h"

#ifdef ONNXSHIFT_TARGET_IS_GPU
#include "blur_pool/gpu.h"
#include "conv/gpu.h"
#include "deform_attention/gpu.h"
#include "deform_conv/gpu.h"
#include "quantized/gpu.h"
#include "resample/gpu.h"
#include "roi_pool/gpu.h"
#define CPU_ONLY(...) nullptr, nullptr, false
#define CPU_AND_CUDA(...) make<__VA_ARGS__>, trials_of<__VA_ARGS__>, true
#else
#include "blur_pool/cpu.h"
#include "conv/cpu.h"
#include "deform_attention/cpu.h"
#include "deform_conv/cpu.h"
#include "quantized/cpu.h"
#include "resample/cpu.h"
#include "roi_pool/cpu.h"
#define CPU_ONLY(...) make<__VA_ARGS__>, nullptr, false
#define CPU_AND_CUDA(...) make<__VA_ARGS__>, nullptr, true
#endif

ONNXSHIFT_TARGET_BEGIN

std::vector<Op> ops() {
  const std::vector<DType> floats = {DType::kFloat32, DType::kFloat16, DType::kFloat64};
  const std::vector<DType> bytes = {DType::kUint8, DType::kInt8};
  constexpr Type T, F = DType::kFloat32, I8 = DType::kInt8;
  constexpr bool kOptional = false, kTunable = true;
  // clang-format off
  std::vector<Op> table = {
      {kDomain, "BlurPool", floats, {{"X", T}, {"scale", T, kOptional}, {"bias", T, kOptional}}, T, 0,
       infer<BlurAttributes, false>, CPU_AND_CUDA(BlurKernel, false), kTunable},
      {kDomain, "MaxBlurPool", floats, {{"X", T}, {"scale", T, kOptional}, {"bias", T, kOptional}}, T, 0,
       infer<BlurAttributes, true>, CPU_AND_CUDA(BlurKernel, true), kTunable},
      {kDomain, "DeformConv", floats,
       {{"X", T}, {"W", T}, {"offset", T}, {"B", T, kOptional}, {"mask", T, kOptional}}, T, 0,
       infer<DeformAttributes>, CPU_AND_CUDA(DeformKernel), kTunable},
      {kDomain, "ConvBlurPool", floats, {{"X", T}, {"W", T}, {"B", T, kOptional}}, T, 0,
       infer<ConvBlurAttributes>, CPU_AND_CUDA(ConvBlurKernel), kTunable},
      {kDomain, "DeformAttention", floats,
       {{"value", T}, {"level_shapes", DType::kInt64}, {"locations", T}, {"weights", T},
        {"level_starts", DType::kInt64, kOptional}, {"reference", T, kOptional}, {"scale", T, kOptional}}, T, 0,
       infer<AttentionAttributes>, CPU_AND_CUDA(AttentionKernel)},
      {kDomain, "Conv3x3", floats, {{"X", T}, {"W", T}, {"B", T, kOptional}, {"addend", T, kOptional}}, T, 0,
       infer<Conv3x3Attributes>, CPU_AND_CUDA(Conv3x3Kernel), kTunable},
      {kDomain, "BlurUpsample", floats, {{"X", T}, {"scale", T, kOptional}, {"bias", T, kOptional}}, T, 0,
       infer<UpsampleAttributes>, CPU_AND_CUDA(UpsampleKernel), kTunable},
      {kDomain, "AliasFreeActivation", floats,
       {{"X", T}, {"frequency", T, kOptional}, {"amplitude", T, kOptional}}, T, 0,
       infer<AliasFreeAttributes>, CPU_AND_CUDA(AliasFreeKernel)},
      {kDomain, "DeformRoIPool", floats, {{"X", T}, {"rois", T}, {"offset", T, kOptional}}, T, 1,
       infer<RoiAttributes, false>, CPU_AND_CUDA(RoiKernel, false)},
      {kDomain, "DeformPSRoIPool", floats, {{"X", T}, {"rois", T}, {"offset", T, kOptional}}, T, 1,
       infer<RoiAttributes, true>, CPU_AND_CUDA(RoiKernel, true)},
      {kDomain, "QuantizedDeformConv", bytes,
       {{"X", T}, {"W", I8}, {"w_scale", F}, {"offset", F}, {"B", F, kOptional}, {"mask", F, kOptional}}, T, 0,
       infer<QuantizedConvAttributes, true>, CPU_AND_CUDA(QuantizedConvKernel, true)},
      {kDomain, "QuantizedConvToFloat", bytes, {{"X", T}, {"W", I8}, {"w_scale", F}, {"B", F, kOptional}}, F, 0,
       infer<QuantizedConvAttributes, false>, CPU_AND_CUDA(QuantizedConvKernel, false)},
      {kDomain, "QuantizedBlurPool", bytes,
       {{"X", T}, {"W", I8}, {"w_scale", F}, {"B", F, kOptional}, {"w_zero_point", I8, kOptional}}, T, 0,
       infer<QuantizedBlurAttributes, false>, CPU_AND_CUDA(QuantizedBlurKernel, false)},
      {kDomain, "QuantizedMaxBlurPool", bytes,
       {{"X", T}, {"W", I8}, {"w_scale", F}, {"B", F, kOptional}, {"w_zero_point", I8, kOptional}}, T, 0,
       infer<QuantizedBlurAttributes, true>, CPU_AND_CUDA(QuantizedBlurKernel, true)},
  };
  // clang-format on
#ifdef ONNXSHIFT_TARGET_IS_GPU
  return with_cuda_kernels(table);
#else
  return with_tuned_variants(table);
#endif
}

ONNXSHIFT_TARGET_END
