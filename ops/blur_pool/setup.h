// What the CPU blur methods derive from a problem before they start.
#pragma once

#include <algorithm>

#include "blur_pool/problem.h"
#include "core/scratch.h"
#include "simd/tile.h"

// For a loop over a few registers. It compiles far faster than `unroll`, above all with sanitizers.
#define ONNXSHIFT_UNROLL _Pragma("GCC unroll 8")

ONNXSHIFT_TARGET_BEGIN

constexpr int64_t kBlurTaskElements = 48 * 1024;
constexpr int64_t kZeroRow = -1;

struct Range {
  int first, count;
};

inline int positions_read(const Window& window, int outputs) {
  return (outputs - 1) * window.stride + window.kernel;
}

// The pixel under one tap of one output, or -1 for a zero.
inline int source_of(const Window& window, Border border, int output, int tap) {
  return border_index(output * window.stride - window.pad + tap, window.size, border);
}

// Whether the depth axis does nothing.
inline bool is_flat(const BlurProblem& problem) {
  const BlurAxis& depth = problem.axes[0];
  return depth.max.size == 1 && depth.max.kernel == 1 && depth.blur.kernel == 1 && depth.blur.pad == 0 &&
         depth.blur.output == 1 && depth.taps[0] == 1;
}

inline bool is_square(const BlurProblem& problem) {
  const BlurAxis &height = problem.axes[1], &width = problem.axes[2];
  return height.blur.kernel == width.blur.kernel && height.max.kernel == width.max.kernel;
}

// A scale or bias in the working type. After the last channel, `slack` more values start again from the
// first.
template <class Real>
const Real* per_channel(const BlurProblem& problem, const void* values, Real fallback, Scratch& scratch,
                        int64_t slack = kLanes<Real>) {
  const int64_t channels = problem.x_layout.channels;
  Real* result = scratch.take<Real>(channels + slack);
  if (values) {
    read_values(values, problem.dtype, 0, channels, result);
    for (int64_t c = 0; c < slack; ++c) result[channels + c] = result[c];
  } else {
    std::fill_n(result, channels + slack, fallback);
  }
  return result;
}

// The input rows under each row that some outputs of one depth slice read, as offsets in a plane or kZeroRow:
// [row that the blur reads][depth tap][max window].
inline const int64_t* input_rows(const BlurProblem& problem, int slice, Range rows, Scratch& scratch) {
  const BlurAxis &depth = problem.axes[0], &height = problem.axes[1];
  const int count = positions_read(height.blur, rows.count);
  const int64_t pitch = problem.axes[2].max.size * problem.x_layout.block;
  int64_t* const offsets =
      scratch.take<int64_t>(int64_t{count} * depth.blur.kernel * depth.max.kernel * height.max.kernel);
  int64_t* next = offsets;
  for (int h = 0; h < count; ++h) {
    const int y = source_of(height.blur, problem.border, rows.first, h);
    for (int d = 0; d < depth.blur.kernel; ++d) {
      const int z = source_of(depth.blur, problem.border, slice, d);
      for (int i = 0; i < depth.max.kernel; ++i) {
        const int64_t first_row = int64_t{source_of(depth.max, Border::kEdge, z, i)} * height.max.size;
        for (int j = 0; j < height.max.kernel; ++j) {
          *next++ =
              z < 0 || y < 0 ? kZeroRow : (first_row + source_of(height.max, Border::kEdge, y, j)) * pitch;
        }
      }
    }
  }
  return offsets;
}

// Any problem, through working rows.
void blur_in_bands(const BlurProblem& problem, void* y, Runtime& runtime);

// The common channels-first problems, in registers. Returns false, having done nothing, for any other.
bool blur_in_strips(const BlurProblem& problem, void* y, Runtime& runtime);

// The common problems with vectors of channels, in registers. Returns false for any other, and where a max
// has met a NaN.
bool blur_in_blocks(const BlurProblem& problem, void* y, Runtime& runtime);

ONNXSHIFT_TARGET_END
