#include "deform_attention/problem.h"

#include <algorithm>
#include <numeric>

namespace onnxshift {
namespace {

enum { kValue, kLevelShapes, kLocations, kWeights, kLevelStarts, kReference, kScale };

Shape integers(const Tensor& tensor, const char* name, const Shape& expected) {
  Shape values(checked_product(expected));
  std::memcpy(values.data(), required_data(tensor, name, expected), values.size() * sizeof(int64_t));
  return values;
}

void place_levels(const Inputs& inputs, AttentionProblem& problem) {
  const int count = problem.level_count;
  const Shape sizes = integers(inputs[kLevelShapes], "level_shapes", {count, 2});
  for (int64_t size : sizes) {
    require(size >= 1 && size <= kMaxLevelSide, "input 'level_shapes' must hold sizes from 1 to ",
            kMaxLevelSide, ", got ", sizes);
  }
  Shape areas(count), starts(count);
  for (int l = 0; l < count; ++l) areas[l] = sizes[2 * l] * sizes[2 * l + 1];
  if (inputs[kLevelStarts].absent()) {
    std::partial_sum(areas.begin(), areas.end() - 1, starts.begin() + 1);
    const int64_t total = starts.back() + areas.back();
    require(total == problem.pixels, "input 'level_shapes' must describe the ", problem.pixels,
            " pixels that 'value' has, got ", sizes, ", which make ", total);
  } else {
    starts = integers(inputs[kLevelStarts], "level_starts", {count});
  }
  for (int l = 0; l < count; ++l) {
    require(starts[l] >= 0 && starts[l] <= problem.pixels - areas[l],
            "inputs 'level_shapes' and 'level_starts' must keep each level inside the ", problem.pixels,
            " pixels that 'value' has, but level ", l, " has ", sizes[2 * l], " x ", sizes[2 * l + 1],
            " and starts at ", starts[l]);
    problem.levels[l] = {{int(sizes[2 * l + 1]), int(sizes[2 * l])}, int(starts[l]), 0};
  }
}

PointOperand point_operand(const Tensor& tensor, const char* name, const AttentionProblem& problem) {
  if (tensor.absent()) return {};
  const Shape& shape = tensor.shape;
  const auto fits = [&](int axis, int64_t size) { return shape[axis] == 1 || shape[axis] == size; };
  require(shape.size() == 5 && fits(0, problem.batch) && fits(1, problem.queries) && fits(2, problem.heads) &&
              (fits(3, problem.level_count) || fits(3, problem.points)) && shape[4] == 2,
          "input '", name, "' must have shape [1 or ", problem.batch, ", 1 or ", problem.queries, ", 1 or ",
          problem.heads, ", 1 or ", problem.level_count, " or ", problem.points, ", 2], got ", shape);
  const int64_t pairs = shape[2] * shape[3];
  const bool each_point = shape[3] == problem.points;
  const auto step = [&](int axis, int64_t within) { return shape[axis] == 1 ? 0 : within; };
  return {tensor.data,
          step(0, shape[1] * pairs),
          step(1, pairs),
          step(2, shape[3]),
          step(3, !each_point),
          each_point,
          pairs};
}

}  // namespace

AttentionAttributes::AttentionAttributes(const Attributes& attributes)
    : points(attributes.integers("points", 0, kMaxExtent)),
      centred(attributes.choice("coordinates", {"unit", "grid"})),
      align_corners(attributes.flag("align_corners")),
      softmax(attributes.flag("softmax")) {
  if (points == Shape{0}) points.clear();
  require(points.size() <= kMaxLevels && !std::count(points.begin(), points.end(), 0),
          "attribute 'points' must be [0], or positive for each of at most ", kMaxLevels, " levels, got ",
          points);
}

Shape AttentionAttributes::output_shape(const Inputs& inputs) const {
  const Shape &value = inputs[kValue].shape, &locations = inputs[kLocations].shape;
  const auto is_extent = [](int64_t size) { return size != 0 && size <= kMaxExtent; };
  require(value.size() == 4 && std::all_of(value.begin() + 1, value.end(), is_extent),
          "input 'value' must have shape [N, pixels, heads, width], the last three from 1 to ", kMaxExtent,
          ", got ", value);
  require(locations.size() == 5 && is_extent(locations[3]),
          "input 'locations' must have shape [N, queries, heads, points, 2], with 1 to ", kMaxExtent,
          " points, got ", locations);
  return {value[0], locations[1],
          value[2] == kUnknown || value[3] == kUnknown ? kUnknown : value[2] * value[3]};
}

AttentionProblem AttentionAttributes::problem(const Inputs& inputs) const {
  const int64_t queries = output_shape(inputs)[1], given = inputs[kLocations].shape[3];
  const Shape &value = inputs[kValue].shape, &sizes = inputs[kLevelShapes].shape;
  require(sizes.size() == 2 && sizes[0] >= 1 && sizes[0] <= kMaxLevels,
          "input 'level_shapes' must have shape [levels, 2], with 1 to ", kMaxLevels, " levels, got ", sizes);
  const int64_t levels = sizes[0];
  require(!points.empty() || given % levels == 0,
          "input 'locations' must have equally many points for each of ", levels, " levels, got ", given,
          " in all");
  const Shape counts = sized(points, "points", levels, given / levels);
  const int64_t total = std::accumulate(counts.begin(), counts.end(), int64_t{0});

  AttentionProblem problem{};
  problem.dtype = inputs[kValue].dtype;
  problem.batch = value[0];
  problem.pixels = value[1];
  problem.queries = queries;
  problem.heads = int(value[2]);
  problem.width = int(value[3]);
  problem.points = int(given);
  problem.level_count = int(levels);
  problem.centred = centred;
  problem.align_corners = align_corners;
  problem.softmax = softmax;
  problem.value = inputs[kValue].data;
  problem.locations = required_data(inputs[kLocations], "locations", {value[0], queries, value[2], total, 2});
  problem.weights = required_data(inputs[kWeights], "weights", {value[0], queries, value[2], total});
  problem.reference = point_operand(inputs[kReference], "reference", problem);
  problem.scale = point_operand(inputs[kScale], "scale", problem);
  place_levels(inputs, problem);
  for (int l = 0, end = 0; l < levels; ++l) problem.levels[l].end = end += int(counts[l]);
  return problem;
}

}  // namespace onnxshift
