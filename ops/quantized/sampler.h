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
  void sample(int64_t first_pixel, int pixels, uint8_t* panel, Scratch& scratch) const;
  // Queues what sampling these pixels is likely to read.
  void queue(int64_t first_pixel, int pixels, Lookahead& lookahead) const;

 private:
  // Each sample's cell, and three pairs of 16-bit numbers: its left and right weights, and its gain.
  struct Located {
    int *cells, *left, *right, *gains;
  };
  // An output pixel.
  struct Cursor {
    int64_t pixel;
    int first_cell, row, column;
  };

  void fill_row(uint8_t* to, const uint8_t* top, const uint8_t* bottom) const;
  Cursor cursor_at(int64_t pixel) const;
  template <bool Logits>
  void locate(Cursor& cursor, int pixels, const Located& located) const;
  template <int Width>
  void blend(const Located& located, int64_t count, uint8_t* to) const;

  const QuantizedConvProblem& problem_;
  const int64_t width_, pitch_;  // channels in a sample of the panel, and in a cell
  const int row_step_, image_step_;
  const int64_t most_images_;
  int64_t first_image_ = 0;
  uint8_t* cells_;
  float* leads_;      // for each offset channel of a pixel, in vectors of rows and of columns
  int* first_cells_;  // of each sample's offset group
};

ONNXSHIFT_TARGET_END
