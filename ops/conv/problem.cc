#include "conv/problem.h"

namespace onnxshift {

Conv3x3Attributes::Conv3x3Attributes(const Attributes& attributes) {
  conv.pads = sized(attributes.integers("conv_pads", 0, kMaxStep), "conv_pads", 4, 1);
  conv.x_block = attributes.block("session_x_block");
  conv.y_block = attributes.block("session_y_block");
  conv.activation = Activation::read(attributes);
}

Shape Conv3x3Attributes::output_shape(const Inputs& inputs) const {
  return conv.output(inputs[0], inputs[1]).dims(false);
}

DeformProblem Conv3x3Attributes::problem(const Inputs& inputs) const {
  const Shape &x = inputs[0].shape, &weights = inputs[1].shape;
  require(x.size() == 4, "input 'X' must have shape [N, C, H, W], got ", x);
  require(weights.size() == 4 && weights[2] == 3 && weights[3] == 3,
          "input 'W' must have shape [M, C, 3, 3], got ", weights);
  return conv.problem(inputs[0], inputs[1], inputs[2]);
}

const void* Conv3x3Attributes::addend(const Inputs& inputs) const {
  return inputs[3].absent() ? nullptr : padded_data(inputs[3], "addend", output_shape(inputs), 1);
}

}  // namespace onnxshift
