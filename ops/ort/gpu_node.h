// A node on the CUDA provider: lends its kernel the session's device, stream and device memory.
#pragma once

#include "ort/node.h"

namespace onnxshift::ort {

class GpuNode final : public Node {
 public:
  GpuNode(const Op& op, DType dtype, const OrtKernelInfo* info);
  void run(OrtKernelContext* context) override;

 private:
  const OrtMemoryInfo* memory_ = nullptr;  // the allocator owns it
};

}  // namespace onnxshift::ort
