// A float32 3x3 convolution at stride 1, as both CPU methods take it.
#pragma once

#include <algorithm>

#include "core/scratch.h"
#include "core/weight_cache.h"
#include "deform_conv/problem.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN

constexpr int kSide = 3, kTaps = kSide * kSide;

// Memory order [M / block of M][C / block of C][tap][block of C][block of M]. That is ONNX Runtime's order
// for blocked filters, and with blocks of 1 it is ONNX's own.
struct Filters {
  const float* data;
  int64_t count, channels, block, channel_block;
  bool constant;

  // As one image, whose channels are the filters.
  Layout layout() const { return {count, channels * kTaps, block}; }
  // A weight's pixel in that image.
  int64_t place(int64_t channel, int tap) const {
    const int64_t within = channel % channel_block;
    return (channel - within) * kTaps + tap * channel_block + within;
  }
  // Returns a vector of filters from `first` on, as [place][filter]. Those past the last are zero.
  const float* read_vector(int64_t first, Scratch& scratch) const {
    constexpr int L = kLanes<float>;
    float* vector = scratch.take<float>(channels * kTaps * L);
    if (count - first < L) std::fill_n(vector, channels * kTaps * L, 0.0f);
    read_tile<float>(data, DType::kFloat32, layout(),
                     {0, first, std::min<int64_t>(L, count - first), 0, channels * kTaps},
                     {vector, L, Order::kPixelMajor});
    return vector;
  }
  // `setting` is whatever else a packed form depends on.
  WeightSource source(int64_t setting = 0) const {
    return {data,
            count * channels * kTaps * int64_t{sizeof(float)},
            constant,
            {count, block, channel_block, setting}};
  }
};

// The blocks of `y_layout` are whole vectors. Either layout may hold more channels than the filters name.
struct Convolution3x3 {
  int64_t batch;
  DeformAxis down, along;
  Layout x_layout, y_layout;
  const float* x;
  Filters filters;
  const float* bias;    // a value for each channel of `y`
  const float* addend;  // null, or like `y`, and added before the activation
  Activation activation;
  float* y;

  int64_t vectors() const { return ceil_div(filters.count, kLanes<float>); }
  // How many taps lie inside the image, summed over all output pixels.
  double taps_inside() const { return double(batch) * taps_inside(down) * taps_inside(along); }

 private:
  static int64_t taps_inside(const DeformAxis& axis) {
    int64_t count = 0;
    for (int tap = 0; tap < kSide; ++tap)
      count += std::max(std::min(axis.output, axis.size + axis.pad - tap) - std::max(axis.pad - tap, 0), 0);
    return count;
  }
};

ONNXSHIFT_TARGET_END
