#include "simd/gemm.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

template <class Operand, class Sum, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Product<Operand, Sum>& product, int64_t row,
                                             Lookahead& lookahead) {
  constexpr int L = kLanes<Sum>;
  RegisterTile<Sum, Rows, Vectors> tile;
  const Sum* start = product.start + row * product.start_row;
  tile.each([&](int i, int j, auto& sum)
                ONNXSHIFT_LAMBDA { sum = load(start + i * product.start_row + j * L); });

  const int64_t a_row = product.a_row, a_step = product.a_step, b_step = product.b_step;
  const Operand *a = product.a + row * a_row, *b = product.b;
  // Clang would reach each row from the last, in a chain of additions that a narrow tile waits for.
  int64_t rows[Rows] = {};
  unroll<Rows - 1>([&](auto i) ONNXSHIFT_LAMBDA { rows[i + 1] = opaque((i + 1) * a_row); });
  const auto step = [&]() ONNXSHIFT_LAMBDA {
    tile.add_products([&](int i) ONNXSHIFT_LAMBDA { return a[rows[i]]; },
                      [&](int j) ONNXSHIFT_LAMBDA { return load(b + j * L); });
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
  Sum* c = product.c + row * c_row;
  tile.each([&](int i, int j, auto& sum) ONNXSHIFT_LAMBDA { store(c + i * c_row + j * L, sum); });
}

}  // namespace

template <class Operand, class Sum>
void multiply(const Product<Operand, Sum>& product, Lookahead& lookahead) {
  for_each_register_tile(product.rows, product.vectors, [&](int row, auto height, auto width) {
    multiply_tile<Operand, Sum, height, width>(product, row, lookahead);
  });
}

template void multiply(const Product<float>&, Lookahead&);
template void multiply(const Product<double>&, Lookahead&);
template void multiply(const Product<TwoShorts, int>&, Lookahead&);
#ifdef ONNXSHIFT_FOUR_BYTES
template void multiply(const Product<FourBytes, int>&, Lookahead&);
#endif

ONNXSHIFT_TARGET_END
