// Moves rectangles of channels and pixels between tensors, of any layout and type, and working buffers.
#pragma once

#include "core/activation.h"
#include "core/tensor.h"
#include "simd/vec.h"

ONNXSHIFT_TARGET_BEGIN

template <class Real>
constexpr DType kDTypeOf = sizeof(Real) == 4 ? DType::kFloat32 : DType::kFloat64;

struct Region {
  int64_t image, channel, channels, pixel, pixels;
};

// Pixel-major is [pixel][channel], and channel-major is [channel][pixel].
enum class Order { kPixelMajor, kChannelMajor };

template <class Real>
struct Tile {
  Real* data;
  int64_t pitch;
  Order order;
};

// Both touch exactly the region's elements. `Real` is the type that `dtype` computes in.
template <class Real>
void read_tile(const void* tensor, DType dtype, const Layout& layout, const Region& region,
               const Tile<Real>& tile);
template <class Real>
void write_tile(void* tensor, DType dtype, const Layout& layout, const Region& region, const Tile<Real>& tile,
                const Activation& activation);

// Reads `count` elements of a flat tensor, from element `first` on.
template <class Real>
void read_values(const void* tensor, DType dtype, int64_t first, int64_t count, Real* to) {
  read_tile<Real>(tensor, dtype, {1, 0, 1}, {0, 0, 1, first, count}, {to, 0, Order::kChannelMajor});
}

ONNXSHIFT_TARGET_END
