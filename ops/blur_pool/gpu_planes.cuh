// The usual blur of channels-first planes, bound by memory alone.
//
// A block copies its tile to shared memory in aligned packs, whatever the width: many small planes, a band
// of one plane, or a rectangle of a wide one. A thread then walks down one output column. It filters each
// row once, and keeps the last few results in registers for the vertical filter.
#pragma once

#include <algorithm>

#include "blur_pool/gpu_pixels.cuh"

namespace onnxshift::gpu {

constexpr int kPlaneThreads = 128, kMostPlaneTaps = 7;

struct PlaneBlur {
  BlurProblem problem;
  void* y;
  int64_t planes;
  Divisor<int64_t> channels;
  Divisor<int> tiles[2];         // in a plane: down, across
  Divisor<int> columns, strips;  // a thread's digits in a tile, last first; the rest is its plane
  int strip_rows, tile_planes;
  int pitch;       // between rows in shared memory; it equals the width modulo a pack
  int tile_bytes;  // the table of rows follows
};

// The first of `count` consecutive positions that hold all those which an output reads, border included.
ONNXSHIFT_DEVICE int first_read(const Window& blur, int output, int count) {
  return max(min(output * blur.stride - blur.pad, blur.size - count), 0);
}

// The pixels that a run of outputs reads.
struct Reach {
  int first, count;

  ONNXSHIFT_DEVICE Reach(const BlurAxis& axis, int output, int outputs, int taps) {
    const int last = first_read(axis.blur, min(output + outputs, axis.blur.output) - 1, taps) + taps - 1;
    first = window_pixel(axis.max, first_read(axis.blur, output, taps), 0);
    count = window_pixel(axis.max, last, axis.max.kernel - 1) + 1 - first;
  }
};

// The horizontal filter of one output column. The border is folded into its weights, so every thread reads
// `Taps` consecutive positions. Taps are positive, and a weight of zero marks a position that is not read.
template <int Taps>
struct RowFilter {
  float weights[Taps] = {};
  int start;        // the pixel under the first position, which padding can put before the row
  int first, last;  // the two pixels at the ends, inside the row

  ONNXSHIFT_DEVICE RowFilter(const BlurAxis& axis, Border border, int output) {
    const int position = first_read(axis.blur, output, Taps),
              left = output * axis.blur.stride - axis.blur.pad;
    if (position == left) {
#pragma unroll
      for (int i = 0; i < Taps; ++i) weights[i] = axis.taps[i];
    } else {
#pragma unroll 1
      for (int tap = 0; tap < axis.blur.kernel; ++tap) {
        const int place = border_index(left + tap, axis.blur.size, border) - position;
#pragma unroll
        for (int i = 0; i < Taps; ++i) weights[i] += i == place ? axis.taps[tap] : 0;
      }
    }
    start = position - axis.max.pad;
    first = window_pixel(axis.max, position, 0);
    last = window_pixel(axis.max, position + Taps - 1, axis.max.kernel - 1);
  }

  // The row's values under the positions: its pixels, or the max of each two.
  template <bool Max, class T>
  ONNXSHIFT_DEVICE void read(const T* tile, int row, float (&values)[Taps]) const {
    float pixel = float(tile[row + first]);
#pragma unroll
    for (int i = 0; i < Taps; ++i) {
      const float next =
          i + 1 == Taps ? (Max ? float(tile[row + last]) : 0) : float(tile[row + start + i + 1]);
      values[i] = Max ? larger(pixel, next) : pixel;
      pixel = next;
    }
  }
};

// Copies a run of elements with `team` threads. Its two addresses are alike modulo a pack.
template <class T>
ONNXSHIFT_DEVICE void copy_span(T* to, const T* from, int length, int member, int team) {
  const int head = min(int(-reinterpret_cast<uintptr_t>(from) % kPackBytes / sizeof(T)), length);
  const int tail = length - (length - head) % kLanes<T>;
#pragma unroll 2
  for (int n = head + member * kLanes<T>; n < tail; n += team * kLanes<T>) start_copy(to + n, from + n);
  if (const int n = member < head ? member : tail + member - head; n < length) to[n] = from[n];
}

// Where the tile holds the two rows of a max window, or a blur's one. Negative for a row of zeros.
struct alignas(8) RowPair {
  int upper, lower;
};

template <class T, int Taps, bool Max>
ONNXSHIFT_KERNEL(kPlaneThreads, 8)
blur_planes(const __grid_constant__ PlaneBlur p) {
  const BlurAxis &height = p.problem.axes[1], &width = p.problem.axes[2];
  const int tile_rows = p.strips.value * p.strip_rows;
  int block = blockIdx.x;
  const int tile_left = p.tiles[1].peel(block) * p.columns.value,
            tile_top = p.tiles[0].peel(block) * tile_rows;
  const int64_t first_plane = int64_t{block} * p.tile_planes, plane_pixels = p.problem.x_layout.pixels;
  const int planes = p.planes - first_plane < p.tile_planes ? int(p.planes - first_plane) : p.tile_planes;

  // Whole rows follow each other in memory, and make one span. Otherwise each row is a span.
  const bool whole_rows = p.tiles[1].value == 1;
  const Reach down(height, tile_top, tile_rows, height.blur.kernel),
      across(width, tile_left, p.columns.value, Taps);
  const T* x = static_cast<const T*>(p.problem.x) + first_plane * plane_pixels +
               int64_t{down.first} * width.max.size + across.first;
  T* tile = reinterpret_cast<T*>(shared_memory + reinterpret_cast<uintptr_t>(x) % kPackBytes);
  if (whole_rows) {
    copy_span(tile, x, int((planes - 1) * plane_pixels) + (down.count - 1) * p.pitch + across.count,
              threadIdx.x, kPlaneThreads);
  } else {
    for (int row = threadIdx.x / kWarp; row < down.count; row += kPlaneThreads / kWarp) {
      copy_span(tile + row * p.pitch, x + int64_t{row} * width.max.size, across.count, threadIdx.x % kWarp,
                kWarp);
    }
  }
  // The vertical border is resolved once for the block.
  const int kernel = height.blur.kernel, stride = height.blur.stride;
  RowPair* rows = reinterpret_cast<RowPair*>(shared_memory + p.tile_bytes);
#pragma unroll 1
  for (int n = threadIdx.x; n < (tile_rows - 1) * stride + kernel; n += kPlaneThreads) {
    const int row = border_index(tile_top * stride - height.blur.pad + n, height.blur.size, p.problem.border);
    const auto at = [&](int place) {
      return row < 0 ? -1 : (window_pixel(height.max, row, place) - down.first) * p.pitch;
    };
    rows[n] = {at(0), at(height.max.kernel - 1)};
  }

  int plane = threadIdx.x;
  const int column = tile_left + p.columns.peel(plane), strip_top = p.strips.peel(plane) * p.strip_rows;
  const int top = tile_top + strip_top, outputs = min(p.strip_rows, height.blur.output - top);
  const bool active = plane < planes && column < width.blur.output && outputs > 0;
  const RowFilter<Taps> filter(width, p.problem.border, column);
  int64_t image = first_plane + plane;
  T* y = static_cast<T*>(p.y) + image * p.problem.y_layout.pixels + int64_t{top} * width.blur.output + column;
  const Affine<T> affine(p.problem, p.channels.peel(image));
  finish_copies();
  if (!active) return;

  const int corner = int(plane * plane_pixels) - across.first;
  rows += strip_top * stride;
  float taps[Taps], filtered[Taps] = {};  // of the latest row first
#pragma unroll
  for (int i = 0; i < Taps; ++i) taps[i] = i < kernel ? height.taps[kernel - 1 - i] : 0;
  float lower[Taps] = {};  // the values along `lower_row`, which the next max window shares
  int lower_row = -1;
  const auto filter_next_row = [&] {
    const RowPair pair = *rows++;
#pragma unroll
    for (int i = Taps - 1; i > 0; --i) filtered[i] = filtered[i - 1];
    filtered[0] = 0;
    if (pair.upper < 0) return;
    if (Max && pair.upper != lower_row) filter.template read<Max>(tile, corner + pair.upper, lower);
    float values[Taps];
    filter.template read<Max>(tile, corner + pair.lower, values);
    lower_row = pair.lower;
#pragma unroll
    for (int i = 0; i < Taps; ++i) {
      if (filter.weights[i] > 0)
        filtered[0] += filter.weights[i] * (Max ? larger(values[i], lower[i]) : values[i]);
      lower[i] = values[i];
    }
  };
#pragma unroll 1
  for (int n = stride; n < kernel; ++n) filter_next_row();
#pragma unroll 1
  for (int n = 0; n < outputs; ++n, y += width.blur.output) {
    filter_next_row();
    if (stride == 2) filter_next_row();
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Taps; ++i) {
      if (i < kernel) sum += taps[i] * filtered[i];
    }
    *y = T(affine(sum, p.problem.activation));
  }
}

// The width of the kernel that serves this problem, or 0 if none does.
inline int plane_taps(const BlurProblem& problem) {
  const BlurAxis &depth = problem.axes[0], &height = problem.axes[1], &width = problem.axes[2];
  const int taps = std::max({height.blur.kernel, width.blur.kernel, 3}) | 1;
  const auto fits = [](const BlurAxis& axis) {
    const Window& blur = axis.blur;
    // Every window overlaps the input, so the border reads pixels that are next to it.
    return blur.pad < blur.kernel && (blur.output - 1) * blur.stride - blur.pad < blur.size &&
           blur.size >= blur.kernel && blur.stride <= std::min(blur.kernel, 2) && axis.max.kernel <= 2 &&
           std::all_of(axis.taps, axis.taps + blur.kernel, [](float tap) { return tap > 0; });
  };
  const bool flat = depth.max.size == 1 && depth.max.kernel == 1 && depth.blur.kernel == 1 &&
                    depth.blur.output == 1 && depth.blur.pad == 0 && depth.taps[0] == 1;
  const bool served = flat && fits(height) && fits(width) && problem.x_layout.block == 1 &&
                      problem.border != Border::kWrap && (!problem.has_max || width.max.kernel == 2);
  return served && taps <= std::min(kMostPlaneTaps, width.blur.size) ? taps : 0;
}

// False if the problem is not one for these kernels.
template <class T>
bool launch_plane_blur(const BlurProblem& problem, void* y, const Queue& queue) {
  const int taps = plane_taps(problem);
  if (!taps) return false;
  const BlurAxis &height = problem.axes[1], &width = problem.axes[2];
  const auto even_share = [](int64_t total, int64_t most) {
    return int(ceil_div(total, ceil_div(total, most)));
  };
  const auto reach = [](const BlurAxis& axis, int outputs, int count) {
    return std::min<int64_t>(axis.max.size, (outputs - 1) * axis.blur.stride + count + axis.max.kernel - 1);
  };
  // A thread has about 128 bytes of input, which keeps enough of it in flight.
  const int columns = even_share(width.blur.output, kPlaneThreads);
  const int strip_rows = even_share(height.blur.output, 2 * kLanes<T>);
  const int64_t plane_strips = ceil_div(height.blur.output, strip_rows);
  const int strips = even_share(plane_strips, kPlaneThreads / columns);
  const int64_t tiles[] = {ceil_div(plane_strips, strips), ceil_div(width.blur.output, columns)};
  const int tile_planes = tiles[0] * tiles[1] == 1 ? kPlaneThreads / (columns * strips) : 1;

  const int64_t rows =
      reach(height, strips * strip_rows, height.blur.kernel) + int64_t{tile_planes - 1} * height.max.size;
  const int64_t pitch = tiles[1] == 1
                            ? width.max.size
                            : round_up(reach(width, columns, taps), kLanes<T>) + width.max.size % kLanes<T>;
  const int64_t tile_bytes = round_up(rows * pitch * sizeof(T), kPackBytes) + kPackBytes;
  const int64_t bytes = tile_bytes + (strips * strip_rows * height.blur.stride + taps) * sizeof(RowPair);
  if (bytes > kPlainShared) return false;  // negative pads skip most of it

  const int64_t planes = problem.batch * problem.x_layout.channels;
  void (*const kernels[][2])(PlaneBlur) = {{blur_planes<T, 3, false>, blur_planes<T, 3, true>},
                                           {blur_planes<T, 5, false>, blur_planes<T, 5, true>},
                                           {blur_planes<T, 7, false>, blur_planes<T, 7, true>}};
  launch(kernels[taps / 2 - 1][problem.has_max],
         {ceil_div(planes, tile_planes) * tiles[0] * tiles[1], kPlaneThreads, int(bytes)}, queue,
         PlaneBlur{problem,
                   y,
                   planes,
                   problem.x_layout.channels,
                   {tiles[0], tiles[1]},
                   columns,
                   strips,
                   strip_rows,
                   tile_planes,
                   int(pitch),
                   int(tile_bytes)});
  return true;
}

}  // namespace onnxshift::gpu
