// DeformRoIPool and DeformPSRoIPool: attributes and validation, for every target.
#pragma once

#include "core/attributes.h"
#include "core/tensor.h"

namespace onnxshift {

// The limits of docs/roi-ops.md. Below them, float32 tells neighbouring samples and pixels apart.
constexpr int kMaxBins = 1024, kMaxRoiMap = 1 << 20, kMaxRoiCorner = 1 << 22;

struct RoiAxis {
  int size;    // of the map
  int pooled;  // bins
  int groups;  // score maps; 1 in DeformRoIPool
  int parts;   // offsets
};

// Validated. DeformRoIPool has one group and one class, so one kernel can serve both ops.
struct RoiProblem {
  DType dtype;
  bool position_sensitive;
  int64_t batch, boxes;
  int64_t channels, classes;  // of the output; each class has channels / classes of them
  RoiAxis axes[2];            // y, then x
  int sampling_ratio;
  float spatial_scale, offset_scale;
  const void *x, *rois, *offset;  // the offset may be null
};

struct RoiAttributes {
  RoiAttributes(const Attributes& attributes, bool position_sensitive);

  Shape output_shape(const Inputs& inputs) const;
  RoiProblem problem(const Inputs& inputs) const;

  bool position_sensitive;
  std::vector<int64_t> pooled_shape, group_shape;
  int sampling_ratio;
  float spatial_scale, offset_scale;
};

}  // namespace onnxshift
