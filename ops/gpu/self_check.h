// Proves an op's CUDA kernel on the device at hand, against the CPU's.
#pragma once

#include "core/op.h"

namespace onnxshift::gpu {

// Makes `device` current and runs the op's trials there, once for each device, op and type. It waits, so no
// run may call it. `runtime` lends device memory. If the kernel cannot run or disagrees, this throws the
// cause with the words "failed its self-check on the GPU", which `onnxshift.InferenceSession` looks for.
void self_check(const Op& op, DType dtype, const std::vector<Op>& cpu_ops, int device, Runtime& runtime);

}  // namespace onnxshift::gpu
