// Conv3x3 and ConvBlurPool: attributes and validation.
#pragma once

#include "blur_pool/problem.h"
#include "deform_conv/problem.h"

namespace onnxshift {

// A 2-D, 3x3 convolution at stride 1 with one group.
struct Conv3x3Attributes {
  explicit Conv3x3Attributes(const Attributes& attributes, const char* pads_name = "pads");

  Shape output_shape(const Inputs& inputs) const;
  // Of X, W, B and, if the op has that input, the addend.
  DeformProblem problem(const Inputs& inputs) const;
  // A session hands Conv3x3 the runtime's own filters, which are in the blocks of the two images.
  bool has_blocked_filters() const { return !conv.channels_last && !conv.output_channels_last; }

  ConvAttributes conv;
};

struct ConvBlurAttributes {
  explicit ConvBlurAttributes(const Attributes& attributes)
      : first(attributes, "conv_pads"), blur(attributes, false) {}

  // The convolution's result, which the blur reads.
  ImageShape middle(const Inputs& inputs) const { return first.conv.output(inputs[0], inputs[1]); }
  ImageShape output(const Inputs& inputs) const { return blur.output(middle(inputs)); }
  Shape output_shape(const Inputs& inputs) const {
    return output(inputs).dims(first.conv.output_channels_last);
  }

  Conv3x3Attributes first;
  BlurAttributes blur;  // only its geometry applies: the activation belongs to the convolution
};

}  // namespace onnxshift
