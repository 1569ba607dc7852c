// One node of a session: reads its attributes and inputs, and lends its kernel the session's services.
#pragma once

#include "core/op.h"
#include "ort/status.h"

namespace onnxshift::ort {

class Node {
 public:
  Node(const Op& op, DType dtype, const OrtKernelInfo* info);
  void run(OrtKernelContext* context);

 private:
  Inputs blank_inputs_;  // each input's type and constancy, without a shape or data
  Owned<OrtAllocator> allocator_;
  std::unique_ptr<Kernel> kernel_;
};

}  // namespace onnxshift::ort
