// The list of ops with their CUDA kernels.
#include "blur_pool/gpu.h"
#include "conv/gpu.h"
#include "deform_conv/gpu.h"
#include "gpu/device.h"
#include "roi_pool/gpu.h"

namespace onnxshift::gpu {

std::vector<Op> ops() {
  return {
      {kDomain, "BlurPool", 1, 3, 0, infer<BlurAttributes, false>, make<BlurKernel, false>},
      {kDomain, "MaxBlurPool", 1, 3, 0, infer<BlurAttributes, true>, make<BlurKernel, true>},
      {kDomain, "DeformConv", 3, 5, 0, infer<DeformAttributes>, make<DeformKernel>},
      {kDomain, "ConvBlurPool", 2, 3, 0, infer<ConvBlurAttributes>, make<ConvBlurKernel>},
      {kDomain, "DeformRoIPool", 2, 3, 1, infer<RoiAttributes, false>, make<RoiKernel, false>},
      {kDomain, "DeformPSRoIPool", 2, 3, 1, infer<RoiAttributes, true>, make<RoiKernel, true>},
  };
}

}  // namespace onnxshift::gpu
