// One node of a session: reads its attributes and inputs, and lends its kernel the session's services.
#pragma once

#include "core/op.h"
#include "ort/status.h"

namespace onnxshift::ort {

class Node {
 public:
  Node(const Op& op, DType dtype, const OrtKernelInfo* info);
  virtual ~Node() = default;
  virtual void run(OrtKernelContext* context);

 protected:
  // Null unless the input is the same in every run.
  static const OrtValue* constant_input(const OrtKernelInfo* info, size_t index);
  // An input is absent where its value is null, and from `count` on.
  Inputs inputs(size_t count, const std::function<const OrtValue*(size_t)>& value_at) const;
  Inputs inputs(const OrtKernelContext* context) const;

  Owned<OrtAllocator> allocator_;
  std::unique_ptr<Runtime> load_runtime_;  // for a kernel that was loaded, which it must outlive
  std::unique_ptr<Kernel> kernel_;

 private:
  Inputs blank_inputs_;  // each input's type and constancy, without a shape or data
};

}  // namespace onnxshift::ort
