// Samples the bordered image for one tile of output pixels, which may run on into the next images.
#pragma once

#include "deform_conv/image.h"
#include "deform_conv/sampling.h"
#include "simd/lookahead.h"

ONNXSHIFT_TARGET_BEGIN

constexpr int kTilePixels = 96;

template <class Real>
class Sampler {
 public:
  Sampler(const DeformProblem& problem, const Grid& grid, const Tap* taps, int64_t image, int64_t first_pixel,
          int pixels, Scratch& scratch);

  // Finds the cell and the masked corner weights of each of a step's taps, for the calls below.
  void locate_taps(const Step& step, const Slice& slice);

  // Writes [pixel][tap][channel]. It may write up to the slice's pitch past the last channel of a pixel.
  void blend(const Real* image, const Slice& slice, Real* to, int64_t pixel_pitch) const;

  // sums[pixel][channel] = start[pixel * start_pitch + channel] + sum of weights[tap][channel] * sample.
  void blend_weighted(const Real* image, const Slice& slice, const Real* weights, const Real* start,
                      int64_t start_pitch, Real* sums) const;

  // Writes [tap][pixel], from a slice of pitch 1.
  void gather(const Real* plane, Real* to, int64_t tap_pitch) const;

  // Queues what a step is likely to read, for this tile or the next.
  void queue(const Step& step, const Slice& slice, const Real* image, bool next_tile,
             Lookahead& lookahead) const;

 private:
  using Int = IntOf<Real>;

  // Some channels of the offset or the mask, for this tile.
  struct Field {
    const Real* data;
    int64_t pitch;
  };

  template <int Rank>
  void locate_in(const Step& step, Field offsets, Field masks);
  template <class Body>
  void with_shape(const Slice& slice, Body&& body) const;

  const DeformProblem& problem_;
  const Grid& grid_;
  const Tap* taps_;
  const int64_t image_, first_pixel_;
  const int pixels_;
  int64_t located_group_ = -1;
  int located_tap_ = -1, tap_count_ = 0;
  // Each is rows of kTilePixels values.
  Int* anchors_;   // [axis]: where each pixel's window begins; then the cell where its image does
  Real* offsets_;  // [tap][axis]
  Real* masks_;    // [tap]
  Int* cells_;     // [tap]
  Real* weights_;  // [tap][corner]; bit 0 of a corner is the last axis
};

ONNXSHIFT_TARGET_END
