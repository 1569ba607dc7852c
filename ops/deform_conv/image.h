// The copy of the input that sampling reads: [slice][image][pixel][the slice's channels], with a zero border.
//
// One zero ends each row and also serves as the next row's left border; a row of zeros does the same between
// depth slices. Every corner of the cell at index 0 is zero too, and that is where an outside sample points.
#pragma once

#include "deform_conv/plan.h"

ONNXSHIFT_TARGET_BEGIN

struct Grid {
  explicit Grid(const DeformProblem& problem);

  int64_t step[kMaxRank];  // between neighbours on each axis, or 0 where there are none
  int64_t origin, cells;   // the index of the first pixel, and the step to the next image
};

template <class Real>
class BorderedImages {
 public:
  BorderedImages(const DeformProblem& problem, const Plan& plan, int64_t count, Scratch& scratch);

  static int64_t elements_per_image(const DeformProblem& problem, const Plan& plan) {
    return Grid(problem).cells * (plan.slices.back().before + plan.slices.back().pitch);
  }

  // Copies `count` images of the input, from `first` on.
  void fill(int64_t first, int64_t count, Runtime& runtime);

  Real* data(int64_t image, const Slice& slice) const {
    return data_ + (slice.before * count_ + (image - first_) * slice.pitch) * grid.cells;
  }

  const Grid grid;

 private:
  void fill_rows(int64_t count, Runtime& runtime);
  void fill_narrow_rows(int64_t count, Runtime& runtime);
  int64_t row_start(int64_t row) const;

  const DeformProblem& problem_;
  const Plan& plan_;
  const int64_t count_;
  Real* data_;
  int64_t first_ = 0;
};

ONNXSHIFT_TARGET_END
