#include "roi_pool/problem.h"

#include <cmath>

namespace onnxshift {

RoiAttributes::RoiAttributes(const Attributes& attributes, bool sensitive)
    : position_sensitive(sensitive),
      pooled_shape(attributes.integers("pooled_shape", 1, kMaxBins)),
      group_shape(sensitive ? attributes.integers("group_shape", 1, kMaxBins) : Shape{1, 1}),
      sampling_ratio(int(attributes.integer("sampling_ratio", sensitive, sensitive, kMaxKernel))),
      spatial_scale(attributes.real("spatial_scale", 1)),
      offset_scale(attributes.real("offset_scale", 0.1f)) {
  require(pooled_shape.size() == 2, "attribute 'pooled_shape' must have 2 values, got ", pooled_shape);
  if (group_shape.empty()) group_shape = pooled_shape;
  require(group_shape.size() == 2, "attribute 'group_shape' must have 2 values, got ", group_shape);
  require(spatial_scale > 0 && std::isfinite(spatial_scale),
          "attribute 'spatial_scale' must be positive and finite, got ", spatial_scale);
  require(std::isfinite(offset_scale), "attribute 'offset_scale' must be finite, got ", offset_scale);
}

Shape RoiAttributes::output_shape(const Inputs& inputs) const {
  const Shape &x = inputs[0].shape, &rois = inputs[1].shape;
  require(x.size() == 4, "input 'X' must have shape [N, C, H, W], got ", x);
  require(rois.size() == 2 && (rois[1] == 5 || rois[1] == kUnknown),
          "input 'rois' must have shape [R, 5], got ", rois);
  const int64_t channels = ImageShape::of(inputs[0], "X", false).channels;
  const int64_t groups = group_shape[0] * group_shape[1];
  require(channels == kUnknown || channels % groups == 0, "input 'X' must have a multiple of ", groups,
          " channels for group_shape ", group_shape, ", got shape ", x);
  return {rois[0], channels == kUnknown ? kUnknown : channels / groups, pooled_shape[0], pooled_shape[1]};
}

RoiProblem RoiAttributes::problem(const Inputs& inputs) const {
  const Shape output = output_shape(inputs), &x = inputs[0].shape, &offset = inputs[2].shape;
  require(x[2] <= kMaxRoiMap && x[3] <= kMaxRoiMap, "input 'X' must have at most ", kMaxRoiMap,
          " pixels on an axis, got shape ", x);
  Shape expected = {output[0], 2, output[2], output[3]};
  if (position_sensitive && !inputs[2].absent()) {
    const auto is_parts = [](int64_t count) { return count >= 1 && count <= kMaxBins; };
    require(offset.size() == 4 && offset[1] > 0 && offset[1] % 2 == 0 && output[1] % (offset[1] / 2) == 0 &&
                is_parts(offset[2]) && is_parts(offset[3]),
            "input 'offset' must have shape [R, 2 * classes, QH, QW], where classes divides the ", output[1],
            " output channels and QH and QW are from 1 to ", kMaxBins, ", got ", offset);
    expected = {output[0], offset[1], offset[2], offset[3]};
  }

  RoiProblem problem{};
  problem.dtype = inputs[0].dtype;
  problem.position_sensitive = position_sensitive;
  problem.batch = x[0];
  problem.boxes = output[0];
  problem.channels = output[1];
  problem.classes = expected[1] / 2;
  for (int a = 0; a < 2; ++a) {
    problem.axes[a] = {int(x[2 + a]), int(pooled_shape[a]), int(group_shape[a]), int(expected[2 + a])};
  }
  problem.sampling_ratio = sampling_ratio;
  problem.spatial_scale = spatial_scale;
  problem.offset_scale = offset_scale;
  problem.x = inputs[0].data;
  problem.rois = inputs[1].data;
  problem.offset = optional_data(inputs[2], "offset", expected);
  return problem;
}

}  // namespace onnxshift
