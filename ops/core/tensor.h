// An op's inputs, the checks on their shapes, and the layouts of images in memory.
#pragma once

#include <vector>

#include "core/dtype.h"
#include "core/sizes.h"

namespace onnxshift {

struct Tensor {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape = {0};      // an omitted input is the same as one of shape [0]
  bool constant = false;  // the same values in every run, so a kernel may keep what it derives from them

  bool absent() const { return shape.size() == 1 && shape[0] == 0; }
};

// One entry for each input that the op can take.
using Inputs = std::vector<Tensor>;

// The tensor's data, after checking its shape.
inline const void* required_data(const Tensor& tensor, const char* name, const Shape& expected) {
  require(tensor.shape == expected, "input '", name, "' must have shape ", expected, ", got ", tensor.shape);
  return tensor.data;
}

inline const void* optional_data(const Tensor& tensor, const char* name, const Shape& expected) {
  return tensor.absent() ? nullptr : required_data(tensor, name, expected);
}

// The same check where a session may have padded or merged the channels, which are on `axis`. The user never
// wrote their number, so no message shows it.
inline const void* padded_data(const Tensor& tensor, const char* name, const Shape& expected, size_t axis) {
  if (tensor.shape == expected) return tensor.data;
  const auto shown = [axis](const Shape& shape) {
    std::string text;
    for (size_t a = 0; a < shape.size(); ++a) text += (a ? ", " : "") + (a == axis ? "C" : to_text(shape[a]));
    return "[" + text + "]";
  };
  require(shown(tensor.shape) != shown(expected), "input '", name, "' has the wrong number of channels");
  fail("input '", name, "' must have shape ", shown(expected), ", got ", shown(tensor.shape));
}

// Memory order [N][channels / block][pixels][block]. A block of 1 is channels first, a block of all the
// channels is channels last, and ONNX Runtime's blocked layout lies between.
struct Layout {
  int64_t channels, pixels, block;

  ONNXSHIFT_SHARED int64_t at(int64_t image, int64_t channel, int64_t pixel) const {
    const int64_t within = channel % block;
    return (image * channels + channel - within) * pixels + pixel * block + within;
  }
};

// An image tensor's shape, whichever end its channels are at. Any size may be kUnknown.
struct ImageShape {
  int64_t batch, channels;
  Shape spatial;

  static ImageShape of(const Tensor& tensor, const char* name, bool channels_last) {
    const Shape& shape = tensor.shape;
    require(shape.size() >= 3 && shape.size() <= 2 + kMaxRank, "input '", name,
            "' must have a batch, channels and 1 to 3 spatial axes, got shape ", shape);
    for (size_t axis = 1; axis < shape.size(); ++axis) {
      require(shape[axis] != 0 && shape[axis] <= kMaxExtent, "input '", name,
              "' must have channels and spatial sizes from 1 to ", kMaxExtent, ", got ", shape[axis],
              " on axis ", axis);
    }
    if (channels_last) return {shape[0], shape.back(), Shape(shape.begin() + 1, shape.end() - 1)};
    return {shape[0], shape[1], Shape(shape.begin() + 2, shape.end())};
  }

  int rank() const { return static_cast<int>(spatial.size()); }

  Shape dims(bool channels_last) const {
    Shape shape = spatial;
    shape.insert(channels_last ? shape.end() : shape.begin(), channels);
    shape.insert(shape.begin(), batch);
    return shape;
  }

  // `block` applies to a tensor whose shape is written channels first.
  Layout layout(bool channels_last, int64_t block = 1) const {
    require(channels % block == 0, "the channels must be a multiple of the block ", block, ", got ",
            channels);
    return {channels, checked_product(spatial), channels_last ? channels : block};
  }
};

}  // namespace onnxshift
