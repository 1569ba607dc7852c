// Tells the runtime an op's output shape while it loads a graph.
#pragma once

#include "core/op.h"
#include "ort/api.h"

namespace onnxshift::ort {

// Throws, and so sets nothing, where the rank is unknown or the node is invalid. The kernel reports the
// latter.
void infer_shape(const Op& op, OrtShapeInferContext* context);

}  // namespace onnxshift::ort
