// DeformAttention: attributes and validation, for every target.
#pragma once

#include "core/attributes.h"
#include "core/tensor.h"

namespace onnxshift {

// The limits of docs/attention.md. The levels fit a CUDA kernel's parameters, and float32 tells pixels apart.
constexpr int kMaxLevels = 64, kMaxLevelSide = 1 << 20;

struct Level {
  int size[2];  // x, then y
  int start;    // its first pixel in `value`
  int end;      // the points of a head, up to and including this level's
};

// `reference` or `scale`. Its steps count (x, y) pairs, and are zero on an axis that is broadcast.
struct PointOperand {
  const void* data;  // null if it is absent
  int64_t image, query, head, level, point;
  int64_t pairs;  // of one query
};

// Validated: every level lies inside `value`.
struct AttentionProblem {
  DType dtype;
  int64_t batch, pixels, queries;
  int heads, width, points, level_count;
  bool centred, align_corners, softmax;
  const void *value, *locations, *weights;
  PointOperand reference, scale;
  Level levels[kMaxLevels];

  // On an axis of `size` pixels, a location times the gain plus the shift is a position in pixels.
  ONNXSHIFT_SHARED float gain(int size) const {
    return float(size - align_corners) * (centred ? 0.5f : 1.0f);
  }
  ONNXSHIFT_SHARED float shift(int size) const {
    return (centred ? gain(size) : 0) - (align_corners ? 0 : 0.5f);
  }
};

struct AttentionAttributes {
  explicit AttentionAttributes(const Attributes& attributes);

  Shape output_shape(const Inputs& inputs) const;
  // Reads the sizes and starts of the levels, which are in the host's memory on every target.
  AttentionProblem problem(const Inputs& inputs) const;

  std::vector<int64_t> points;  // empty where the levels share them equally
  bool centred, align_corners, softmax;
};

}  // namespace onnxshift
