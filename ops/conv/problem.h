// ConvBlurPool, and the 3x3 convolution that CPU sessions use alone: attributes and validation.
#pragma once

#include "blur_pool/problem.h"
#include "deform_conv/problem.h"

namespace onnxshift {

// A 2-D, 3x3 convolution at stride 1 with one group.
struct Conv3x3Attributes {
  explicit Conv3x3Attributes(const Attributes& attributes);

  Shape output_shape(const Inputs& inputs) const;
  DeformProblem problem(const Inputs& inputs) const;
  const void* addend(const Inputs& inputs) const;  // null if there is none

  ConvAttributes conv;
};

struct ConvBlurAttributes {
  explicit ConvBlurAttributes(const Attributes& attributes) : first(attributes), blur(attributes, false) {}

  // The convolution's result, which the blur reads.
  ImageShape middle(const Inputs& inputs) const { return first.conv.output(inputs[0], inputs[1]); }
  Shape output_shape(const Inputs& inputs) const { return blur.output(middle(inputs)).dims(false); }

  Conv3x3Attributes first;
  BlurAttributes blur;  // only its geometry applies: the activation belongs to the convolution
};

}  // namespace onnxshift
