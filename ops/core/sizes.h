// The limits of docs/ops.md, and size arithmetic that cannot overflow silently.
#pragma once

#include <cstdint>
#include <vector>

#include "core/error.h"
#include "core/target.h"

namespace onnxshift {

constexpr int kMaxRank = 3;                       // spatial axes
constexpr int kMaxKernel = 64;                    // taps or window, an axis
constexpr int kMaxStep = 4096;                    // stride, dilation, pad
constexpr int64_t kMaxExtent = int64_t{1} << 29;  // an axis or the channels, so that coordinates fit an int

using Shape = std::vector<int64_t>;
constexpr int64_t kUnknown = -1;  // a dimension, during shape inference only

ONNXSHIFT_SHARED constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
ONNXSHIFT_SHARED constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The product of the factors, small enough that its size in bytes fits 64 bits too.
inline int64_t checked_product(const Shape& factors) {
  int64_t product = 1;
  for (int64_t factor : factors) {
    const bool overflow = __builtin_mul_overflow(product, factor, &product);
    require(!overflow && product < (int64_t{1} << 56), "a tensor of shape ", factors, " is too large");
  }
  return product;
}

}  // namespace onnxshift
