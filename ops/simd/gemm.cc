#include "simd/gemm.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

template <class Real, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Product<Real>& product, int64_t row,
                                             Lookahead& lookahead) {
  constexpr int L = kLanes<Real>;
  Vec<Real> sums[Rows][Vectors];
  const auto each_sum = [&](auto&& body) ONNXSHIFT_LAMBDA {
    unroll<Rows * Vectors>([&](auto n) ONNXSHIFT_LAMBDA { body(n / Vectors, n % Vectors); });
  };
  const Real* start = product.start + row * product.start_row;
  each_sum([&](int i, int j) ONNXSHIFT_LAMBDA { sums[i][j] = load(start + i * product.start_row + j * L); });

  const int64_t a_row = product.a_row, a_step = product.a_step, b_step = product.b_step;
  const Real *a = product.a + row * a_row, *b = product.b;
  const auto step = [&]() ONNXSHIFT_LAMBDA {
    Vec<Real> right[Vectors];
    unroll<Vectors>([&](auto j) ONNXSHIFT_LAMBDA { right[j] = load(b + j * L); });
    each_sum([&](int i, int j) ONNXSHIFT_LAMBDA { sums[i][j] += a[i * a_row] * right[j]; });
    a += a_step;
    b += b_step;
  };
  // About one fetch for every 50 cycles of multiplies, which is as fast as memory answers.
  constexpr int kStepsPerFetch = 96 / (Rows * Vectors) < 16 ? 96 / (Rows * Vectors) : 16;
  int remaining = product.depth;
  for (; remaining >= kStepsPerFetch && !lookahead.empty(); remaining -= kStepsPerFetch) {
    lookahead.fetch_next();
#pragma GCC unroll 1
    for (int k = 0; k < kStepsPerFetch; ++k) step();
  }
  for (; remaining > 0; --remaining) step();

  const int64_t c_row = product.c_row;
  Real* c = product.c + row * c_row;
  each_sum([&](int i, int j) ONNXSHIFT_LAMBDA { store(c + i * c_row + j * L, sums[i][j]); });
}

}  // namespace

template <class Real>
void multiply(const Product<Real>& product, Lookahead& lookahead) {
  with_constant<4, 2, 3, 1>(product.vectors, [&](auto vectors) {
    if constexpr (vectors <= kStripVectors) {
      for (int row = 0; row < product.rows;) {
        // The last two tiles share their rows evenly, since a short tile cannot hide the multiply's latency.
        const int left = product.rows - row;
        const int rows = left >= 2 * kTileRows ? kTileRows : left > kTileRows ? (left + 1) / 2 : left;
        with_constant<6, 5, 4, 3, 2, 1>(rows, [&](auto count) {
          multiply_tile<Real, count, decltype(vectors)::value>(product, row, lookahead);
        });
        row += rows;
      }
    }
  });
}

template void multiply(const Product<float>&, Lookahead&);
template void multiply(const Product<double>&, Lookahead&);

ONNXSHIFT_TARGET_END
