// The blur of any problem: a thread owns one output pixel of `Lanes` channels, and reads through the cache.
// With channels last, every access is a whole pack and a warp's are consecutive.
#pragma once

#include "blur_pool/problem.h"
#include "gpu/index.cuh"
#include "gpu/pack.cuh"

namespace onnxshift::gpu {

// A NaN wins.
template <class Value>
ONNXSHIFT_DEVICE Value larger(Value a, Value b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Value, float>) {  // one instruction in place of three
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else
#endif
    return a > b || a != a ? a : b;
}

// The pixel under place `place` of the max window at `position`.
ONNXSHIFT_DEVICE int window_pixel(const Window& window, int position, int place) {
  return max(min(position - window.pad + place, window.size - 1), 0);
}

// Turns a channel's filtered value into its output.
template <class T>
struct Affine {
  Real<T> scale = 1, bias = 0;

  ONNXSHIFT_DEVICE Affine(const BlurProblem& problem, int64_t channel) {
    if (problem.scale) scale = Real<T>(static_cast<const T*>(problem.scale)[channel]);
    if (problem.bias) bias = Real<T>(static_cast<const T*>(problem.bias)[channel]);
  }
  ONNXSHIFT_DEVICE Real<T> operator()(Real<T> sum, const Activation& activation) const {
    return activate(sum * scale + bias, activation);
  }
};

struct PixelBlur {
  BlurProblem problem;
  void* y;
  int64_t items, row_packs, plane_packs;  // the last two of the input
  // An item's digits, last first: its pack in a pixel, its place on each axis, and its plane in an image.
  Divisor<int64_t> packs, outputs[kMaxRank], planes;
};

template <class T, int Lanes, bool Max>
ONNXSHIFT_KERNEL(kThreads, 2)
blur_pixels(const __grid_constant__ PixelBlur p) {
  constexpr int kBatch = 3;  // columns whose loads are in flight together
  const int64_t item = item_index();
  if (item >= p.items) return;
  const Border border = p.problem.border;
  const BlurAxis &depth = p.problem.axes[0], &height = p.problem.axes[1], &width = p.problem.axes[2];
  int64_t plane = item;
  const int pack = int(p.packs.peel(plane)), packs = int(p.packs.value);
  const int left = int(p.outputs[2].peel(plane)) * width.blur.stride - width.blur.pad;
  const int top = int(p.outputs[1].peel(plane)) * height.blur.stride - height.blur.pad;
  const int front = int(p.outputs[0].peel(plane)) * depth.blur.stride - depth.blur.pad;
  const auto* x =
      static_cast<const Pack<T, Lanes>*>(p.problem.x) + plane * p.problem.x_layout.pixels * packs + pack;
  const auto row_at = [&](int z, int y) { return x + z * p.plane_packs + y * p.row_packs; };

  Real<T> sums[Lanes] = {};
  for (int tx = 0; tx < width.blur.kernel; tx += kBatch) {
    int columns[kBatch];  // negative for a zero
    Real<T> taps[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      columns[i] = tx + i < width.blur.kernel ? border_index(left + tx + i, width.blur.size, border) : -1;
      taps[i] = columns[i] < 0 ? 0 : width.taps[tx + i];
    }
#pragma unroll 1
    for (int tz = 0; tz < depth.blur.kernel; ++tz) {
      const int z = border_index(front + tz, depth.blur.size, border);
#pragma unroll 1
      for (int ty = 0; ty < height.blur.kernel; ++ty) {
        const int y = border_index(top + ty, height.blur.size, border);
        if (z < 0 || y < 0) continue;
        Real<T> values[kBatch * Lanes];
#pragma unroll
        for (Real<T>& value : values) value = -INFINITY;
        // Takes in the pixels under one place of the columns' max windows.
        const auto read = [&](const Pack<T, Lanes>* row, int place) {
          Pack<T, Lanes> loaded[kBatch] = {};
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const int column = Max ? window_pixel(width.max, columns[i], place) : columns[i];
            if (columns[i] >= 0) loaded[i] = row[int64_t{column} * packs];
          }
#pragma unroll
          for (int n = 0; n < kBatch * Lanes; ++n) {
            values[n] = Max ? larger(values[n], loaded[n / Lanes][n % Lanes]) : loaded[n / Lanes][n % Lanes];
          }
        };
        if constexpr (Max) {
#pragma unroll 1
          for (int mz = 0; mz < depth.max.kernel; ++mz) {
#pragma unroll 1
            for (int my = 0; my < height.max.kernel; ++my) {
              const auto* row = row_at(window_pixel(depth.max, z, mz), window_pixel(height.max, y, my));
#pragma unroll 1
              for (int mx = 0; mx < width.max.kernel; ++mx) read(row, mx);
            }
          }
        } else {
          read(row_at(z, y), 0);
        }
        const Real<T> row_tap = Real<T>(depth.taps[tz]) * height.taps[ty];
#pragma unroll
        for (int n = 0; n < kBatch * Lanes; ++n) sums[n % Lanes] += row_tap * taps[n / Lanes] * values[n];
      }
    }
  }

  if (p.problem.scale || p.problem.bias || p.problem.activation.enabled) {
    const int64_t channel = (p.planes.peel(plane) * packs + pack) * Lanes;
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
      sums[lane] = Affine<T>(p.problem, channel + lane)(sums[lane], p.problem.activation);
    }
  }
  static_cast<Pack<T, Lanes>*>(p.y)[item] = Pack<T, Lanes>::of(sums);
}

template <class T>
void launch_pixel_blur(const BlurProblem& problem, void* y, const Queue& queue) {
  const Layout& layout = problem.y_layout;
  const bool wide = layout.block % kLanes<T> == 0 && is_aligned(problem.x) && is_aligned(y);
  const int lanes = wide ? kLanes<T> : 1;
  const int64_t items = problem.batch * layout.channels * layout.pixels / lanes;
  const int64_t packs = layout.block / lanes, row = packs * problem.axes[2].max.size;
  PixelBlur params{
      problem, y, items, row, row * problem.axes[1].max.size, packs, {}, layout.channels / layout.block};
  for (int a = 0; a < kMaxRank; ++a) params.outputs[a] = problem.axes[a].blur.output;
  void (*const kernels[][2])(PixelBlur) = {
      {blur_pixels<T, 1, false>, blur_pixels<T, 1, true>},
      {blur_pixels<T, kLanes<T>, false>, blur_pixels<T, kLanes<T>, true>}};
  launch(kernels[wide][problem.has_max], Grid::of_items(items), queue, params);
}

}  // namespace onnxshift::gpu
