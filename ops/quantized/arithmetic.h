// The rounded steps of docs/integer-ops.md. CPU kernels run them on vectors, and CUDA kernels on scalars.
// A source that includes this is compiled without fused multiply-adds, so that every target rounds alike.
#pragma once

#include <cmath>

#include "deform_conv/sampling.h"
#include "quantized/problem.h"

#ifndef ONNXSHIFT_TARGET_IS_GPU
#include "simd/integer.h"
#endif

ONNXSHIFT_TARGET_BEGIN

ONNXSHIFT_SHARED int nearest(float value) { return int(rintf(value)); }
ONNXSHIFT_SHARED float clamped(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

// Within 1e-5 of the sigmoid: the ratio is a Padé form of exp(-x / 8).
template <class Real>
ONNXSHIFT_SHARED Real rational_sigmoid(Real logit) {
  const Real x = logit == logit ? clamped(logit, -16, 16) : logit;
  Real ratio = ((x - 24) * (x - 24) + 192) / ((x + 24) * (x + 24) + 192);
  for (int i = 0; i < 3; ++i) ratio = ratio * ratio;
  return 1 / (1 + ratio);
}

template <class Real>
ONNXSHIFT_SHARED auto gain_of(Real mask, float gain) {
  const Real scaled = mask * gain;
  return nearest(clamped(scaled == scaled ? scaled : Real{}, -kMaxGain, kMaxGain));
}

// Positions count from a border of one pixel. This is the centre of an output's window.
ONNXSHIFT_SHARED int centre_of(const DeformAxis& axis, int output) {
  return (output * axis.stride - axis.pad + axis.dilation * (axis.kernel - 1) / 2 + 1) * kPixel;
}

// `moved` is the offset plus the tap's lead. A position stops at the border, where only the border has
// weight.
template <class Real, class Int>
ONNXSHIFT_SHARED Int position_of(Real moved, float offset_scale, Int centre, int size) {
  const Int far = (size + 1) * kPixel - Int{};
  Int position = nearest(clamped(moved * (offset_scale * kPixel), -0x1p30f, 0x1p30f)) + centre;
  position = position > 0 ? position : Int{};
  return position < far ? position : far;
}

// A tap's distance from the kernel's centre.
ONNXSHIFT_SHARED float lead_of(const DeformAxis& axis, int tap) {
  return float(tap * axis.dilation - axis.dilation * (axis.kernel - 1) / 2);
}

// The four weights sum to kPixel.
template <class Int>
struct Corners {
  ONNXSHIFT_SHARED Corners(Int y, Int x) {
    const Int down = y & (kPixel - 1), right = x & (kPixel - 1);
    bottom_right = (down * right + kPixel / 2) >> kPixelBits;
    top_right = right - bottom_right;
    bottom_left = down - bottom_right;
    top_left = kPixel - down - top_right;
  }

  Int top_left, top_right, bottom_left, bottom_right;
};

// From steps of Y to an unsigned byte.
template <bool MayLeak = true, class Real>
ONNXSHIFT_SHARED auto round_output(Real steps, const Rescaling& rescaling) {
  const Activation& activation = rescaling.activation;
  if (MayLeak) steps = steps < Real{} ? steps * activation.slope : steps;
  return nearest(clamped(steps, activation.low, activation.high)) + rescaling.y_zero_point;
}

ONNXSHIFT_TARGET_END
