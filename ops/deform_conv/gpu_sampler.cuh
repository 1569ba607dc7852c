// What every DeformConv kernel does alike: locating a sample, blending its corners, and writing an output.
#pragma once

#include <cmath>

#include "deform_conv/gpu.h"
#include "gpu/index.cuh"
#include "gpu/pack.cuh"

namespace onnxshift::gpu {

// An image's runs of packs, or its channels of single elements. Strides are in bytes.
struct Source {
  const char* data;
  Strides strides;
  int64_t row, plane;
};

// An output pixel: where its offsets, its masks and its image begin, and the first corner of its window.
struct Pixel {
  int64_t offset, mask, image;
  int anchor[kMaxRank];
};

// One tap's offset and mask, as stored. Converting them would wait for the loads.
template <class T>
struct Move {
  T along[kMaxRank], mask;
};

// Where the source holds a sample's first corner, above a bit for each corner that is inside the image.
// A corner's number has x as its lowest bit.
struct Cell {
  int64_t bits;

  ONNXSHIFT_DEVICE int64_t place() const { return bits >> 8; }
  ONNXSHIFT_DEVICE bool has(int corner) const { return unsigned(bits) & 1u << corner; }
};

template <class R>
struct alignas(16) Blend {
  R x, y;         // fractions
  R front, back;  // the mask, shared between the two planes of a 3-D sample
};

template <class R>
struct Sample {
  Cell cell;
  Blend<R> blend;
};

// `Rank` is 2 or 3 below. A 1-D image is one row, whose samples never move off it.
struct Sampler {
  DeformAxis axes[kMaxRank];
  Divisor<int64_t> pixels, width;  // of the output
  Divisor<int> height, taps;
  int rank;
  float scale;
  const Tap* tap_table;
  const void *offset, *mask;
  int64_t mask_logits_at;
  Strides offset_strides, mask_strides;  // a channel is a whole tap of the offset
  int64_t component[kMaxRank];           // from there to its move along each axis
  Source x;

  ONNXSHIFT_DEVICE Pixel pixel_at(int64_t image, int64_t index) const {
    int64_t rows = index;
    const int column = int(width.peel(rows));
    int plane = int(rows);
    const int row = height.peel(plane);
    const auto anchor = [&](int a, int place) { return place * axes[a].stride - axes[a].pad; };
    return {offset_strides.at(image, 0, index),
            mask_strides.at(image, mask_logits_at, index),
            image * x.strides.image,
            {anchor(0, plane), anchor(1, row), anchor(2, column)}};
  }

  template <class T, int Rank>
  ONNXSHIFT_DEVICE Move<T> read(const Pixel& pixel, int offset_group, int tap) const {
    Move<T> move{{T(0.0f), T(0.0f), T(0.0f)}, T(1.0f)};
    const int64_t channel = int64_t{offset_group} * taps.value + tap;
    if (offset) {
      const T* first = static_cast<const T*>(offset) + pixel.offset + channel * offset_strides.channel;
#pragma unroll
      for (int a = kMaxRank - Rank; a < kMaxRank; ++a) {
        if (a != 1 || rank > 1) move.along[a] = first[component[a]];
      }
    }
    if (mask) move.mask = static_cast<const T*>(mask)[pixel.mask + channel * mask_strides.channel];
    return move;
  }

  // The sample in run or channel `run` of the source.
  template <class T, int Rank>
  ONNXSHIFT_DEVICE Sample<Real<T>> sample(const Pixel& pixel, int run, int tap, const Move<T>& move) const {
    constexpr int kLowCorners[] = {0x0f, 0x33, 0x55};
    const Tap& place = tap_table[tap];
    int corners = offset ? 0xff : 0x01, index = 0;  // a plain convolution reads no neighbour
    Real<T> fractions[kMaxRank] = {};
#pragma unroll
    for (int a = kMaxRank - Rank; a < kMaxRank; ++a) {
      const Real<T> delta = (Real<T>(move.along[a]) + place.lead[a]) * scale;
      const auto [cell, fraction] = locate(pixel.anchor[a] + place.shift[a], delta, axes[a].size);
      if (cell < 0) corners &= cell == kOutside ? 0 : ~kLowCorners[a];
      if (cell == axes[a].size - 1) corners &= kLowCorners[a];
      index = index * axes[a].size + cell;
      fractions[a] = fraction;
    }
    Real<T> gain = Real<T>(move.mask);
    if (mask_logits_at) gain = 1 / (1 + std::exp(-gain));
    return {{(pixel.image + x.strides.at(0, run, index)) * 256 + corners},
            {fractions[2], fractions[1], gain * (1 - fractions[0]), gain * fractions[0]}};
  }
};

// The four corners of a sample in one plane. Loading and using them are apart, so that work fits between.
// `data` is the source's, moved on to the pack or channel that is wanted.
template <class T, int Rank, int Lanes = kLanes<T>>
struct Corners {
  using Item = Pack<T, Lanes>;
  Item values[4];

  ONNXSHIFT_DEVICE void load(const Source& x, const char* data, Cell cell, int plane = 0) {
    const char *upper = data + cell.place(), *lower = upper + x.row;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const char* corner = (n < 2 ? upper : lower) + n % 2 * x.strides.pixel;
      values[n] = {};
      if (cell.has(4 * plane + n)) values[n] = *reinterpret_cast<const Item*>(corner);
    }
  }

  ONNXSHIFT_DEVICE void add_to(Real<T> (&sums)[Lanes], const Blend<Real<T>>& blend, Real<T> gain) const {
    const Real<T> upper = gain * (1 - blend.y), lower = gain * blend.y;
    const Real<T> weights[] = {upper * (1 - blend.x), upper * blend.x, lower * (1 - blend.x),
                               lower * blend.x};
#pragma unroll
    for (int n = 0; n < 4 * Lanes; ++n) sums[n % Lanes] += weights[n / Lanes] * values[n / Lanes][n % Lanes];
  }

  // Adds the whole sample, whose first plane is loaded.
  ONNXSHIFT_DEVICE void finish(Real<T> (&sums)[Lanes], const Source& x, const char* data,
                               const Sample<Real<T>>& sample) {
    add_to(sums, sample.blend, sample.blend.front);
    if constexpr (Rank == 3) {
      load(x, data + x.plane, sample.cell, 1);
      add_to(sums, sample.blend, sample.blend.back);
    }
  }
};

struct Output {
  void* y;
  Strides strides;
  const void *bias, *addend;
  Activation activation;

  template <class T>
  ONNXSHIFT_DEVICE void write(int64_t at, int64_t filter, Real<T> sum) const {
    if (bias) sum += Real<T>(__ldg(static_cast<const T*>(bias) + filter));  // so it can pass the stores
    if (addend) sum += Real<T>(__ldg(static_cast<const T*>(addend) + at));
    static_cast<T*>(y)[at] = T(activate(sum, activation));
  }

  // Up to `count` consecutive filters of one pixel.
  template <class T, int N>
  ONNXSHIFT_DEVICE void write(int64_t image, int filter, int64_t pixel, int count,
                              const Real<T> (&sums)[N]) const {
    const int64_t at = strides.at(image, filter, pixel);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (n < count) write<T>(at + n * strides.channel, filter + n, sums[n]);
    }
  }
};

// What every kernel is given.
struct Layer {
  Sampler sampler;
  Output output;
  int64_t batch;
};

}  // namespace onnxshift::gpu
