#include "simd/gemm.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

template <class Real, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Product<Real>& product, int64_t row) {
  constexpr int L = kLanes<Real>;
  Vec<Real> sums[Rows][Vectors];
  const auto each_sum = [&](auto&& body) ONNXSHIFT_LAMBDA {
    unroll<Rows * Vectors>([&](auto n) ONNXSHIFT_LAMBDA { body(n / Vectors, n % Vectors); });
  };
  const Real* start = product.start + row * product.start_row;
  each_sum([&](int i, int j) ONNXSHIFT_LAMBDA { sums[i][j] = load(start + i * product.start_row + j * L); });

  const int64_t a_row = product.a_row, a_step = product.a_step, b_step = product.b_step;
  const Real *a = product.a + row * a_row, *b = product.b;
  int remaining = product.depth;
  do {
    Vec<Real> right[Vectors];
    unroll<Vectors>([&](auto j) ONNXSHIFT_LAMBDA { right[j] = load(b + j * L); });
    each_sum([&](int i, int j) ONNXSHIFT_LAMBDA { sums[i][j] += a[i * a_row] * right[j]; });
    a += a_step;
    b += b_step;
  } while (--remaining);

  const int64_t c_row = product.c_row;
  Real* c = product.c + row * c_row;
  each_sum([&](int i, int j) ONNXSHIFT_LAMBDA { store(c + i * c_row + j * L, sums[i][j]); });
}

}  // namespace

template <class Real>
void multiply(const Product<Real>& product) {
  with_constant<4, 2, 3, 1>(product.vectors, [&](auto vectors) {
    if constexpr (vectors <= kStripVectors) {
      for (int row = 0; row < product.rows;) {
        // The last two tiles share their rows evenly, since a short tile cannot hide the multiply's latency.
        const int left = product.rows - row;
        const int rows = left >= 2 * kTileRows ? kTileRows : left > kTileRows ? (left + 1) / 2 : left;
        with_constant<6, 5, 4, 3, 2, 1>(
            rows, [&](auto count) { multiply_tile<Real, count, decltype(vectors)::value>(product, row); });
        row += rows;
      }
    }
  });
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);

ONNXSHIFT_TARGET_END
