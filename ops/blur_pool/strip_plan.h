// Cuts a row into strips: runs of outputs whose inputs fit in two vectors. Each tap's columns are picked out
// of those with one permute, whose indices also apply the border rule.
#pragma once

#include "blur_pool/setup.h"
#include "simd/lanes.h"

ONNXSHIFT_TARGET_BEGIN

constexpr int kMostStripTaps = 7, kMostStripWindow = 3;

enum class StripKind {
  kHalving,  // a stride of 2 down the rows
  kPaired,   // the same where a row fits in one vector: the second one holds the next plane
  kDense,    // a stride of 1 both ways, so that one vector of columns is enough
  kSparse,   // any other stride
  kLine,     // planes of one row
};

// AVX2 has no permute of two vectors. So it first sorts a strip's columns into an even and an odd vector,
// which leaves a tap with all its columns in one of them. Its stores are two halves that may overlap.
constexpr bool kSortsColumns = kLanes<float> == 8;

constexpr bool is_sorted(StripKind kind) {
  return kSortsColumns && (kind == StripKind::kHalving || kind == StripKind::kLine);
}

// What the strips in the middle of a row have in common.
struct StripLanes {
  Vec<int> taps[kMostStripTaps];
  Vec<int> neighbours[kMostStripWindow - 1][2];  // a column's others in the max window, for each vector
  LaneRun loads[2], stores[2];
  int outputs;
  bool reads_zero;
  bool mixed;  // whether, once sorted, some permute still needs both vectors
};

struct Strip {
  const StripLanes* lanes;
  int column, output;  // under the first lanes
};

struct Strips {
  const Strip *begin, *end;
};

// No strips where too few outputs fit, as with a border that wraps around a long row.
Strips plan_strips(const BlurAxis& axis, Border border, StripKind kind, Scratch& scratch);

ONNXSHIFT_TARGET_END
