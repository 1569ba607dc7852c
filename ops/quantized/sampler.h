// Fills the panel of an integer convolution. Pixels are counted through the images of a batch.
#pragma once

#include "core/scratch.h"
#include "quantized/problem.h"
#include "simd/lookahead.h"

ONNXSHIFT_TARGET_BEGIN

// What may be written past a panel's last row.
constexpr int kPanelSlack = kVectorBytes;

// The windows of a plain convolution, straight from the input.
void copy_windows(const QuantizedConvProblem& problem, int64_t width, int64_t first_pixel, int pixels,
                  uint8_t* panel);

// Samples a copy of some images, [offset group][image][row][column] cells inside a border of the zero point.
// A cell interleaves the channels of a pixel with those of the pixel below it. So a sample's four corners lie
// side by side, and one product of byte pairs blends two of them.
class ByteSampler {
 public:
  ByteSampler(const QuantizedConvProblem& problem, int64_t width, Scratch& scratch);

  int64_t most_images() const { return most_images_; }
  // Copies these images of the input, for the calls below.
  void fill(int64_t first_image, int64_t images, Runtime& runtime);
  void sample(int64_t first_pixel, int pixels, uint8_t* panel, Scratch& scratch, Lookahead& lookahead) const;
  // Queues what sampling these pixels is likely to read.
  void queue(int64_t first_pixel, int pixels, Lookahead& lookahead) const;

 private:
  // Each sample's cell, and three pairs of 16-bit numbers: its left and right weights, and its gain.
  struct Located {
    int *cells, *left, *right, *gains;
  };
  // An output pixel.
  struct Cursor {
    int first_cell, row, column;
  };
  // What a vector of samples adds to its offsets, counted from the first pixel of a run along a row.
  struct Steps {
    float lead_down[kLanes<float>], lead_across[kLanes<float>];
    int centre[kLanes<int>], first_cell[kLanes<int>];
  };

  void fill_row(uint8_t* to, const uint8_t* top, const uint8_t* bottom) const;
  Cursor cursor_at(int64_t pixel) const;
  template <bool Logits>
  void locate(const Cursor& at, int64_t count, const float* offsets, const float* masks,
              const Located& located) const;
  template <int Width>
  void blend(const Located& located, int64_t count, uint8_t* to, Lookahead& lookahead) const;

  const QuantizedConvProblem& problem_;
  const int64_t width_, pitch_;  // channels in a sample of the panel, and in a cell
  const int row_step_, image_step_;
  const int64_t most_images_, longest_run_;
  int64_t first_image_ = 0;
  uint8_t* cells_;
  Steps* steps_;
};

ONNXSHIFT_TARGET_END
