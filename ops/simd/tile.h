// Moves rectangles of channels and pixels between tensors, of any layout and type, and working buffers.
#pragma once

#include <algorithm>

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

// Calls move(region, tile) for each image, where a region's pixels run on into the next images.
template <class Real, class Move>
void for_each_image(const Layout& layout, Region region, Tile<Real> tile, Move&& move) {
  for (int64_t left = region.pixels; left > 0; left -= region.pixels, region.pixel = 0, ++region.image) {
    region.pixels = std::min(left, layout.pixels - region.pixel);
    move(region, tile);
    if (left > region.pixels)
      tile.data += region.pixels * (tile.order == Order::kPixelMajor ? tile.pitch : 1);
  }
}

// Reads `count` elements of a flat tensor, from element `first` on.
template <class Real>
void read_values(const void* tensor, DType dtype, int64_t first, int64_t count, Real* to) {
  read_tile<Real>(tensor, dtype, {1, 0, 1}, {0, 0, 1, first, count}, {to, 0, Order::kChannelMajor});
}

ONNXSHIFT_TARGET_END
