// The list of ops with their CPU kernels, compiled once for each instruction set.
#include "blur_pool/cpu.h"
#include "conv/cpu.h"
#include "deform_conv/cpu.h"
#include "roi_pool/cpu.h"

ONNXSHIFT_TARGET_BEGIN

std::vector<Op> cpu_ops() {
  return {
      {kDomain, "BlurPool", 1, 3, 0, infer<BlurAttributes, false>, make<BlurKernel, false>},
      {kDomain, "MaxBlurPool", 1, 3, 0, infer<BlurAttributes, true>, make<BlurKernel, true>},
      {kDomain, "DeformConv", 3, 5, 0, infer<DeformAttributes>, make<DeformKernel>},
      {kDomain, "ConvBlurPool", 2, 3, 0, infer<ConvBlurAttributes>, make<ConvBlurKernel>},
      {kDomain, "DeformRoIPool", 2, 3, 1, infer<RoiAttributes, false>, make<RoiKernel, false>},
      {kDomain, "DeformPSRoIPool", 2, 3, 1, infer<RoiAttributes, true>, make<RoiKernel, true>},
      {kSessionDomain, "Conv3x3", 2, 4, 0, infer<Conv3x3Attributes>, make<Conv3x3Kernel>},
  };
}

ONNXSHIFT_TARGET_END
