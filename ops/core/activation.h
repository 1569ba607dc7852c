// The fused activation. Each kind is a slope below zero followed by a clamp, and each passes NaN through.
#pragma once

#include <cmath>

#include "core/attributes.h"
#include "core/target.h"

namespace onnxshift {

struct Activation {
  bool enabled = false;
  float slope = 1, low = -INFINITY, high = INFINITY;

  static Activation read(const Attributes& attributes) {
    const int kind = attributes.choice("activation", {"none", "relu", "leaky_relu", "clip"});
    const float alpha = attributes.real("alpha", 0), beta = attributes.real("beta", 0);
    const Activation kinds[] = {{}, {true, 1, 0}, {true, alpha}, {true, 1, alpha, beta}};
    return kinds[kind];
  }
};

}  // namespace onnxshift

ONNXSHIFT_TARGET_BEGIN

// `Value` is a scalar or a vector.
template <class Value>
ONNXSHIFT_SHARED Value activate(Value y, const Activation& activation) {
  if (__builtin_expect(!activation.enabled, 1)) return y;
  const Value low = activation.low - Value{}, high = activation.high - Value{};
  y = y < Value{} ? y * activation.slope : y;
  y = low > y ? low : y;
  return high < y ? high : y;
}

ONNXSHIFT_TARGET_END
