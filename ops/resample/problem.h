// BlurUpsample and AliasFreeActivation: attributes, validation and index arithmetic, for every target.
#pragma once

#include "blur_pool/problem.h"
#include "core/op.h"

namespace onnxshift {

// A position on an upsampled axis, as `pixel * stride + phase`.
struct Place {
  int pixel, phase;

  static ONNXSHIFT_SHARED Place of(int position, int stride) {
    const int phase = position % stride;
    return phase < 0 ? Place{position / stride - 1, phase + stride} : Place{position / stride, phase};
  }
};

// The output at a place adds up taps[phase + j * stride] * (pixel - j), for each j below `terms(phase)`.
struct UpAxis {
  int size = 1, kernel = 1, stride = 1, before = 0, after = 0, output = 1;
  int shift = 0;  // the position of output 0
  float taps[kMaxKernel] = {1};

  ONNXSHIFT_SHARED Place place(int output_index) const { return Place::of(output_index + shift, stride); }
  ONNXSHIFT_SHARED int terms(int phase) const { return (kernel - phase + stride - 1) / stride; }
  // The input's pixel that this one stands for, or -1 for a zero.
  ONNXSHIFT_SHARED int source(int pixel, Border border) const {
    return pixel < -before || pixel >= size + after ? -1 : border_index(pixel, size, border);
  }
};

// Validated. A 1-D input has one row.
struct UpsampleProblem {
  DType dtype;
  int64_t batch;
  Layout x_layout, y_layout;  // with the same channels and block
  UpAxis height, width;
  Border border;
  Activation activation;
  const void *x, *scale, *bias;  // scale and bias may be null
};

struct AliasFreeProblem {
  DType dtype;
  int64_t batch, channels;
  UpAxis up;
  BlurAxis down;
  Border up_border, border;
  Activation activation;
  const void *x, *frequency, *amplitude;  // the last two may be null
};

// The attributes that say how to upsample, whose names start with `prefix`.
struct Upsampling {
  Upsampling(const Attributes& attributes, const std::string& prefix, size_t most_axes);

  UpAxis axis(size_t index, int64_t size) const;
  ImageShape output(const ImageShape& input) const;

  std::vector<int64_t> kernel_shape, strides, pads, crops;
  std::vector<float> taps;
  Border border;
};

struct UpsampleAttributes {
  explicit UpsampleAttributes(const Attributes& attributes);

  Shape output_shape(const Inputs& inputs) const;
  UpsampleProblem problem(const Inputs& inputs) const;

  Upsampling up;
  bool channels_last;
  int64_t block;
  Activation activation;
};

struct AliasFreeAttributes {
  explicit AliasFreeAttributes(const Attributes& attributes);

  Shape output_shape(const Inputs& inputs) const;
  AliasFreeProblem problem(const Inputs& inputs) const;

  Upsampling up;
  BlurAttributes down;
};

// Either op, on the target whose `Run` takes its problem.
template <class Parsed, auto Run>
class ResampleKernel : public Kernel {
 public:
  explicit ResampleKernel(const Attributes& attributes) : attributes_(attributes) {}

  void run(const Inputs& inputs, Runtime& runtime) override {
    const auto problem = attributes_.problem(inputs);
    void* y = runtime.allocate_output(attributes_.output_shape(inputs));
    if (problem.batch > 0) Run(problem, y, runtime);
  }

 private:
  Parsed attributes_;
};

}  // namespace onnxshift
