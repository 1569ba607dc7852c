// Where the bins of a box sample the map: the formulas of docs/roi-ops.md, for CPU and CUDA kernels alike.
//
// Everything is separable. For one output element:
//   box = locate_box(problem, its row of rois);  zero if box.image < 0
//   for each axis a:  samples[a] = locate_bin(problem, box, a, bin's index, offset[offset_index(...)] or 0)
//   sum, over k from first to before end on both axes, the pixels of samples[a].at(k)
//   multiply by the weight of both axes
#pragma once

#include <cmath>

#include "core/target.h"
#include "roi_pool/problem.h"

ONNXSHIFT_TARGET_BEGIN

// A product that is never fused with an addition: a sample on a bound must fall on the same side everywhere.
template <class Real>
ONNXSHIFT_SHARED Real rounded_product(Real a, Real b) {
#if defined(__CUDA_ARCH__)
  return sizeof(Real) == 4 ? Real(__fmul_rn(a, b)) : Real(__dmul_rn(a, b));
#else
  return a * b + Real(0);  // if this addition is fused, the product is rounded all the same
#endif
}

template <class Real>
struct Box {
  int64_t image;  // -1 where the box gives zeros
  Real start[2], size[2], bin[2];
  int samples[2];  // in each bin
};

template <class Real>
ONNXSHIFT_SHARED Box<Real> locate_box(const RoiProblem& problem, const Real (&roi)[5]) {
  const Box<Real> none{-1, {}, {}, {}, {}};
  if (!(roi[0] >= 0 && roi[0] < Real(0x1p62)) || int64_t(roi[0]) >= problem.batch) return none;
  Box<Real> box{int64_t(roi[0]), {}, {}, {}, {}};
  for (int a = 0; a < 2; ++a) {
    Real low = roi[2 - a], high = roi[4 - a];
    if (problem.position_sensitive) low = std::round(low), high = std::round(high) + 1;
    low = rounded_product<Real>(low, problem.spatial_scale) - Real(0.5);
    high = rounded_product<Real>(high, problem.spatial_scale) - Real(0.5);
    if (!(std::fabs(low) <= kMaxRoiCorner && std::fabs(high) <= kMaxRoiCorner)) return none;
    box.start[a] = low;
    box.size[a] = problem.position_sensitive && high - low < Real(0.1) ? Real(0.1) : high - low;
    box.bin[a] = box.size[a] / problem.axes[a].pooled;
    box.samples[a] = problem.sampling_ratio ? problem.sampling_ratio : int(std::ceil(box.bin[a]));
    if (box.samples[a] < 1) return none;
  }
  return box;
}

// The two pixels of a sample on one axis. Neither weight is zero, which would turn an infinite pixel to NaN:
// a sample on a pixel has that pixel twice.
template <class Real>
struct Neighbours {
  int low, high;
  Real low_weight, high_weight;
};

// One bin's samples along one axis.
template <class Real>
struct Samples {
  Real origin, bin, phase, count, last_pixel;
  int first, end;  // those that are inside
  Real weight;     // of each in the bin's mean

  ONNXSHIFT_SHARED Real position(int k) const { return origin + (k + phase) * bin / count; }
  ONNXSHIFT_SHARED Real clamped(int k) const {
    const Real p = position(k), positive = p > 0 ? p : 0;
    return positive < last_pixel ? positive : last_pixel;
  }
  ONNXSHIFT_SHARED Neighbours<Real> at(int k) const {
    const Real p = clamped(k), fraction = p - int(p);
    if (fraction == 0) return {int(p), int(p), Real(0.5), Real(0.5)};
    return {int(p), int(p) + 1, 1 - fraction, fraction};
  }
};

// The samples of bin `index` on axis `a`. Positions are monotonic, so those inside are consecutive.
template <class Real>
ONNXSHIFT_SHARED Samples<Real> locate_bin(const RoiProblem& problem, const Box<Real>& box, int a, int index,
                                          Real offset) {
  const bool sensitive = problem.position_sensitive;
  const int count = box.samples[a];
  const Real last_pixel = problem.axes[a].size - 1, margin = sensitive ? 0.5 : 1;
  const Real origin = box.start[a] + rounded_product<Real>(index, box.bin[a]) +
                      rounded_product<Real>(problem.offset_scale * box.size[a], offset);
  Samples<Real> samples{origin, box.bin[a], Real(sensitive ? 0 : 0.5), Real(count), last_pixel, 0, count, 0};
  if (count > kMaxKernel) {
    // Skips most of a huge bin. Its samples are about a pixel apart, and rounding moves one by less than 4.
    if (!(std::fabs(origin) <= 4 * kMaxRoiCorner)) return samples.end = 0, samples;
    const Real density = count / box.bin[a];
    const int first = int(-origin * density) - 8, end = int((last_pixel - origin) * density) + 8;
    samples.first = first > 0 ? first : 0;
    samples.end = end < count ? end : count;
  }
  const auto inside = [&](int k) {
    const Real p = samples.position(k);
    return p >= -margin && p <= last_pixel + margin;
  };
  while (samples.first < samples.end && !inside(samples.first)) ++samples.first;
  while (samples.first < samples.end && !inside(samples.end - 1)) --samples.end;
  if (samples.first < samples.end)
    samples.weight = Real(1) / (sensitive ? samples.end - samples.first : count);
  return samples;
}

// Where the offset tensor holds the move along axis `a` of bin (i, j), for one box and class.
ONNXSHIFT_SHARED int64_t offset_index(const RoiProblem& problem, int64_t box, int64_t class_index, int a,
                                      int i, int j) {
  const RoiAxis &y = problem.axes[0], &x = problem.axes[1];
  const int64_t plane = (box * problem.classes + class_index) * 2 + 1 - a;
  return (plane * y.parts + i * y.parts / y.pooled) * x.parts + j * x.parts / x.pooled;
}

// Where X holds the plane that bin (i, j) of an output channel reads.
ONNXSHIFT_SHARED int64_t plane_index(const RoiProblem& problem, int64_t image, int64_t channel, int i,
                                     int j) {
  const RoiAxis &y = problem.axes[0], &x = problem.axes[1];
  const int64_t row = (image * problem.channels + channel) * y.groups + i * y.groups / y.pooled;
  return (row * x.groups + j * x.groups / x.pooled) * y.size * x.size;
}

ONNXSHIFT_TARGET_END
