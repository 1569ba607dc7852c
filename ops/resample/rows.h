// What both CPU kernels do to rows: copy them with their border, and filter them one phase at a time.
#pragma once

#include <algorithm>

#include "core/scratch.h"
#include "resample/problem.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN

// No loop takes more vectors at once, so a buffer with this much to spare needs no partial access.
constexpr int kMostVectors = 8;
template <class Real>
constexpr int kSlack = kMostVectors * kLanes<Real>;

template <class Real>
Real* take_zeros(Scratch& scratch, int64_t count) {
  Real* zeros = scratch.take<Real>(count + kSlack<Real>);
  std::fill_n(zeros, count + kSlack<Real>, Real(0));
  return zeros;
}

// An optional input with a value for each channel, in the working type.
template <class Real>
const Real* channel_values(const void* values, DType dtype, int64_t channels, Real fallback,
                           Scratch& scratch) {
  Real* result = scratch.take<Real>(channels);
  values ? read_values(values, dtype, 0, channels, result) : void(std::fill_n(result, channels, fallback));
  return result;
}

struct Span {
  int first, end;

  int count() const { return end - first; }
};

// The pixels, border included, that these outputs read.
inline Span pixels_under(const UpAxis& axis, Span outputs) {
  return {axis.place(outputs.first).pixel - axis.terms(0) + 1, axis.place(outputs.end - 1).pixel + 1};
}

// Cuts an axis into equal parts of about `wanted` outputs at most.
inline int part_of(const UpAxis& axis, int64_t wanted, int multiple) {
  const int64_t even = ceil_div(axis.output, ceil_div(axis.output, wanted));
  return int(std::min<int64_t>(round_up(even, multiple), axis.output));
}

// Calls visit(index) for each index of `span` that lies outside 0 to `size`.
template <class Visit>
ONNXSHIFT_INLINE void each_outside(Span span, int size, Visit&& visit) {
  for (int index = span.first; index < std::min(span.end, 0); ++index) visit(index);
  for (int index = std::max(span.first, size); index < span.end; ++index) visit(index);
}

// It may write to the rest of the last vector.
template <class Stored>
ONNXSHIFT_INLINE void copy_run(const Stored* from, int64_t count, RealOf<Stored>* to) {
  constexpr int L = kLanes<RealOf<Stored>>;
  int64_t i = 0;
  for (; i + L <= count; i += L) store(to + i, load(from + i));
  if (i < count) store(to + i, load_first(from + i, int(count - i)));
}

// Copies `pixels` of each row, of `block` elements each, and leaves no gaps. A null row is zeros.
template <class Stored>
ONNXSHIFT_INLINE void copy_with_border(const Stored* const* rows, int row_count, const UpAxis& axis,
                                       Border border, Span pixels, int64_t block, RealOf<Stored>* to) {
  const int64_t pitch = pixels.count() * block;
  const Span inside = {std::max(pixels.first, 0), std::min(pixels.end, axis.size)};
  for (int row = 0; row < row_count && inside.count() > 0; ++row) {
    auto* start = to + row * pitch + (inside.first - pixels.first) * block;
    rows[row] ? copy_run(rows[row] + inside.first * block, inside.count() * block, start)
              : void(std::fill_n(start, inside.count() * block, 0));
  }
  each_outside(pixels, axis.size, [&](int pixel) ONNXSHIFT_LAMBDA {
    const int source = axis.source(pixel, border);
    for (int row = 0; row < row_count; ++row) {
      auto* start = to + row * pitch + (pixel - pixels.first) * block;
      const Stored* from = rows[row] && source >= 0 ? rows[row] + source * block : nullptr;
      if (block == 1) {
        *start = from ? widen(*from) : 0;
        continue;
      }
      for (int64_t i = 0; i < block; i += kLanes<RealOf<Stored>>) {
        store_up_to(start + i, from ? load_up_to(from + i, block - i) : Vec<RealOf<Stored>>{}, block - i);
      }
    }
  });
}

// Every `stride`th of `kernel` taps, from `first` on. Each reads `step` elements after the one before.
struct Comb {
  const float* taps;
  int first, stride, kernel;
  int64_t step;

  static Comb of_phase(const UpAxis& axis, int phase, int64_t pixel_elements) {
    return {axis.taps, phase, axis.stride, axis.kernel, -pixel_elements};
  }

  template <int Count, class Real>
  ONNXSHIFT_INLINE void add_to(Vec<Real> (&sums)[Count], const Real* from) const {
    for (int64_t tap = first, at = 0; tap < kernel; tap += stride, at += step) {
      const Vec<Real> weight = splat<Real>(taps[tap]);
      unroll<Count>([&](auto n) ONNXSHIFT_LAMBDA { sums[n] += weight * load(from + at + n * kLanes<Real>); });
    }
  }
};

// Covers `count` elements with calls of body(vectors, first element): `Many` vectors, and at the end `Few`.
template <class Real, int Many, int Few, class Body>
ONNXSHIFT_INLINE void in_vectors(int64_t count, Body&& body) {
  constexpr int L = kLanes<Real>;
  int64_t i = 0;
  if constexpr (std::is_same_v<Real, float>) {
    for (; i + (Many - Few) * L < count; i += Many * L) body(std::integral_constant<int, Many>(), i);
  }
  for (; i < count; i += Few * L) body(std::integral_constant<int, Few>(), i);
}

ONNXSHIFT_TARGET_END
