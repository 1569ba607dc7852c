// BlurPool and MaxBlurPool: attributes, validation and the border rule, for every target.
#pragma once

#include "core/activation.h"
#include "core/attributes.h"
#include "core/tensor.h"

namespace onnxshift {

enum class Border { kReflect, kEdge, kZero, kWrap };

Border read_border(const Attributes& attributes, const char* name);
// Each axis's taps, which sum to 1, one axis after another.
std::vector<float> binomial_taps(const std::vector<int64_t>& kernel_shape);

// The pixel that position `index` reads on an axis of `size` pixels, or -1 for a zero.
ONNXSHIFT_SHARED int border_index(int index, int size, Border border) {
  if (index >= 0 && index < size) return index;
  if (border == Border::kZero) return -1;
  if (border == Border::kEdge || size == 1) return index < 0 ? 0 : size - 1;
  const int period = border == Border::kWrap ? size : 2 * size - 2;
  const int phase = (index % period + period) % period;
  return phase < size ? phase : period - phase;
}

// A window sliding along one axis: output o reads positions o * stride - pad to that plus kernel - 1.
struct Window {
  int size = 1, kernel = 1, stride = 1, pad = 0, output = 1;
};

struct BlurAxis {
  // The dense max comes first, and its output is the blur's input. Its padding never wins, which is the
  // same as an edge border. BlurPool has a max of one pixel.
  Window max, blur;
  float taps[kMaxKernel] = {1};
};

// Validated. An input of lower rank has leading axes of size 1.
struct BlurProblem {
  DType dtype;
  int64_t batch;
  Layout x_layout, y_layout;  // with the same channels and block
  BlurAxis axes[kMaxRank];
  bool has_max;
  Border border;
  Activation activation;
  const void *x, *scale, *bias;  // scale and bias may be null
};

struct BlurAttributes {
  BlurAttributes(const Attributes& attributes, bool with_max);

  ImageShape output(const ImageShape& input) const;
  Shape output_shape(const Inputs& inputs) const;
  // The filter's part of a problem: it has no data, and keeps the block that it is given.
  BlurProblem geometry(const ImageShape& input, DType dtype, int64_t block) const;
  BlurProblem problem(const Inputs& inputs) const;

  std::vector<int64_t> kernel_shape, strides, pads, max_kernel_shape, max_pads;
  std::vector<float> taps;
  enum class AutoPad { kNotSet, kSameUpper, kSameLower } auto_pad;
  Border border;
  bool channels_last;
  int64_t block;
  Activation activation;

 private:
  BlurAxis axis(size_t index, int64_t size) const;
};

}  // namespace onnxshift
