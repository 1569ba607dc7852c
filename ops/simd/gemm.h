// The one matrix product. A BLAS cannot take operands that are produced a panel at a time, so this is ours.
#pragma once

#include "simd/integer.h"
#include "simd/lookahead.h"

ONNXSHIFT_TARGET_BEGIN

// A register tile is up to kTileRows rows of up to kStripVectors vectors.
constexpr int kTileRows = 6, kStripVectors = kRegisters / 8;
template <class Real>
constexpr int kStripWidth = kStripVectors * kLanes<Real>;

// simd/integer.h has those of the integer operands.
template <class Real, class V>
ONNXSHIFT_INLINE void multiply_add(V& sum, Real a, V b) {
  sum += a * b;
}

template <class Real, int Rows, int Vectors>
struct RegisterTile {
  // Calls body(row, vector, sum).
  template <class Body>
  ONNXSHIFT_INLINE void each(Body&& body) {
    unroll<Rows * Vectors>(
        [&](auto n) ONNXSHIFT_LAMBDA { body(n / Vectors, n % Vectors, sums[n / Vectors][n % Vectors]); });
  }

  // sums[i][j] += scalar(i) * vector(j)
  template <class Scalar, class Vector>
  ONNXSHIFT_INLINE void add_products(Scalar&& scalar, Vector&& vector) {
    Vec<Real> right[Vectors];
    unroll<Vectors>([&](auto j) ONNXSHIFT_LAMBDA { right[j] = vector(j); });
    each([&](int i, int j, Vec<Real>& sum) ONNXSHIFT_LAMBDA { multiply_add(sum, scalar(i), right[j]); });
  }

  Vec<Real> sums[Rows][Vectors];
};

// Cuts a strip into tiles, and calls body(first row, rows, vectors) with the last two as constants.
template <class Body>
ONNXSHIFT_INLINE void for_each_register_tile(int rows, int vectors, Body&& body) {
  with_constant<4, 2, 3, 1>(vectors, [&](auto width) {
    if constexpr (width <= kStripVectors) {
      for (int row = 0; row < rows;) {
        // The last two tiles share their rows evenly, since a short tile cannot hide the multiply's latency.
        const int left = rows - row;
        const int count = left >= 2 * kTileRows ? kTileRows : left > kTileRows ? (left + 1) / 2 : left;
        with_constant<6, 5, 4, 3, 2, 1>(count, [&](auto height) { body(row, height, decltype(width)()); });
        row += count;
      }
    }
  });
}

// c[i][j] = start[i][j] + sum over k of a[i][k] * b[k][j], for one strip of columns.
// Each sum runs over k in order, so how the rows and columns are cut never changes a result.
template <class Operand, class Sum = Operand>
struct Product {
  int rows, vectors, depth;
  const Operand* a;
  int64_t a_row, a_step;
  const Operand* b;
  int64_t b_step;
  const Sum* start;  // `c` to accumulate, or a bias with a row pitch of 0
  int64_t start_row;
  Sum* c;
  int64_t c_row;
};

template <class Operand, class Sum = Operand>
void multiply(const Product<Operand, Sum>& product, Lookahead& lookahead);

ONNXSHIFT_TARGET_END
