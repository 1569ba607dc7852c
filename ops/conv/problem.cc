#include "conv/problem.h"

namespace onnxshift {

Conv3x3Attributes::Conv3x3Attributes(const Attributes& attributes, const char* pads_name)
    : conv(ConvAttributes::read(attributes)) {
  conv.pads = sized(attributes.integers(pads_name, 0, kMaxStep), pads_name, 4, 1);
}

Shape Conv3x3Attributes::output_shape(const Inputs& inputs) const {
  return conv.output(inputs[0], inputs[1]).dims(conv.output_channels_last);
}

DeformProblem Conv3x3Attributes::problem(const Inputs& inputs) const {
  const Shape &x = inputs[0].shape, &weights = inputs[1].shape;
  require(x.size() == 4, "input 'X' must have shape ", conv.channels_last ? "[N, H, W, C]" : "[N, C, H, W]",
          ", got ", x);
  require(weights.size() == 4 && weights[2] == 3 && weights[3] == 3,
          "input 'W' must have shape [M, C, 3, 3], got ", weights);
  DeformProblem problem = conv.problem(inputs[0], inputs[1], inputs[2]);
  if (inputs.size() > 3 && !inputs[3].absent()) {
    const Shape shape = output_shape(inputs);
    problem.addend = conv.y_block > 1 ? padded_data(inputs[3], "addend", shape, 1)
                                      : required_data(inputs[3], "addend", shape);
  }
  return problem;
}

}  // namespace onnxshift
