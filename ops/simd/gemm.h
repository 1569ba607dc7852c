// The one matrix product. A BLAS cannot take operands that are produced a panel at a time, so this is ours.
#pragma once

#include "simd/lookahead.h"

ONNXSHIFT_TARGET_BEGIN

// A register tile is up to kTileRows rows of up to kStripVectors vectors.
constexpr int kTileRows = 6, kStripVectors = kRegisters / 8;
template <class Real>
constexpr int kStripWidth = kStripVectors * kLanes<Real>;

// c[i][j] = start[i][j] + sum over k of a[i][k] * b[k][j], for one strip of columns.
// Each sum runs over k in order, so how the rows and columns are cut never changes a result.
template <class Real>
struct Product {
  int rows, vectors, depth;
  const Real* a;
  int64_t a_row, a_step;
  const Real* b;
  int64_t b_step;
  const Real* start;  // `c` to accumulate, or a bias with a row pitch of 0
  int64_t start_row;
  Real* c;
  int64_t c_row;
};

template <class Real>
void multiply(const Product<Real>& product, Lookahead& lookahead);

ONNXSHIFT_TARGET_END
