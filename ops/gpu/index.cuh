// Index arithmetic. A GPU has no integer divider, so the host turns each divisor into a multiplier.
#pragma once

#include "core/tensor.h"
#include "gpu/launch.cuh"

namespace onnxshift::gpu {

// Divides any non-negative `Int` exactly, by Granlund and Montgomery's method.
template <class Int>
struct Divisor {
  using Unsigned = std::make_unsigned_t<Int>;
  Int value;
  Unsigned multiplier = 0;
  int shift = 0;

  Divisor(int64_t positive = 1) : value(Int(positive)) {
    while (uint64_t{1} << shift < uint64_t(value)) ++shift;
    // (2^shift - value) * 2^bits / value + 1, by long division: not every compiler has 128-bit integers.
    uint64_t remainder = (uint64_t{1} << shift) - value;
    for (size_t bit = 0; bit < 8 * sizeof(Int); ++bit) {
      const bool fits = 2 * remainder >= uint64_t(value);
      remainder = 2 * remainder - (fits ? value : 0);
      multiplier = 2 * multiplier + fits;
    }
    ++multiplier;
  }

  // Takes the last digit off a mixed-radix number: returns the remainder, and leaves the quotient.
  ONNXSHIFT_DEVICE Int peel(Int& number) const {
    const Unsigned whole = number;
    const Unsigned high = sizeof(Int) == 4 ? __umulhi(whole, multiplier) : __umul64hi(whole, multiplier);
    number = Int((high + whole) >> shift);
    return Int(whole) - number * value;
  }
};

// The elements between neighbours in a tensor that is channels first or channels last.
struct Strides {
  int64_t image, channel, pixel;

  static Strides of(const Layout& layout) {
    require(layout.block == 1 || layout.block == layout.channels, "a blocked layout runs only on the CPU");
    return {layout.channels * layout.pixels, layout.block == 1 ? layout.pixels : 1, layout.block};
  }
  ONNXSHIFT_DEVICE int64_t at(int64_t n, int64_t c, int64_t p) const {
    return n * image + c * channel + p * pixel;
  }
};

}  // namespace onnxshift::gpu
