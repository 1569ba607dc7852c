#include "simd/tile.h"

#include <algorithm>

#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

// The shape is the source's.
struct Matrix {
  int64_t rows, columns, from_pitch, to_pitch;
  bool transposed;
};

template <bool Whole, class From, class To, class Finish>
ONNXSHIFT_INLINE void transpose_square(const From* from, To* to, const Matrix& matrix, int rows, int columns,
                                       const Finish& finish) {
  using Real = RealOf<From>;
  Vec<Real> square[kLanes<Real>];
  unroll<kLanes<Real>>([&](auto i) ONNXSHIFT_LAMBDA {
    if constexpr (Whole) {
      square[i] = finish(load(from + i * matrix.from_pitch));
    } else {
      square[i] = i < rows ? finish(load_up_to(from + i * matrix.from_pitch, columns)) : Vec<Real>{};
    }
  });
  transpose<Real>(square);
  unroll<kLanes<Real>>([&](auto j) ONNXSHIFT_LAMBDA {
    if constexpr (Whole) {
      store(to + j * matrix.to_pitch, square[j]);
    } else if (j < columns) {
      store_up_to(to + j * matrix.to_pitch, square[j], rows);
    }
  });
}

template <class From, class To, class Finish>
void copy_matrix(const From* from, To* to, const Matrix matrix, const Finish finish) {
  constexpr int L = kLanes<RealOf<From>>;
  if (!matrix.transposed) {
    for (int64_t i = 0; i < matrix.rows; ++i) {
      const From* source = from + i * matrix.from_pitch;
      To* target = to + i * matrix.to_pitch;
      int64_t j = 0;
      for (; j + L <= matrix.columns; j += L) store(target + j, finish(load(source + j)));
      if (const int rest = matrix.columns - j)
        store_first(target + j, finish(load_first(source + j, rest)), rest);
    }
    return;
  }
  for (int64_t j = 0; j < matrix.columns; j += L) {
    for (int64_t i = 0; i < matrix.rows; i += L) {
      const int rows = std::min<int64_t>(L, matrix.rows - i),
                columns = std::min<int64_t>(L, matrix.columns - j);
      const From* source = from + i * matrix.from_pitch + j;
      To* target = to + j * matrix.to_pitch + i;
      // Distant rows are more streams than the processor follows by itself.
      for (int r = 0; r < rows && matrix.from_pitch >= 1024; ++r)
        prefetch<kSecondLevel>(uintptr_t(source + r * matrix.from_pitch) + 256);
      if (rows == L && columns == L) {
        transpose_square<true>(source, target, matrix, L, L, finish);
      } else {
        transpose_square<false>(source, target, matrix, rows, columns, finish);
      }
    }
  }
}

// Calls copy(offset in the tensor, offset in the tile, matrix as seen from the tensor) for each piece.
template <class Real, class Copy>
void for_each_matrix(const Layout& layout, const Region& region, const Tile<Real>& tile, Copy&& copy) {
  const bool pixel_major = tile.order == Order::kPixelMajor;
  if (layout.pixels == 1 && pixel_major) {  // every layout has its channels last
    return copy(region.image * layout.channels + region.channel, 0,
                Matrix{region.pixels, region.channels, layout.channels, tile.pitch, false});
  }
  if (layout.block == 1) {
    return copy((region.image * layout.channels + region.channel) * layout.pixels + region.pixel, 0,
                Matrix{region.channels, region.pixels, layout.pixels, tile.pitch, pixel_major});
  }
  for (int64_t done = 0, run; done < region.channels; done += run) {
    const int64_t channel = region.channel + done;
    run = std::min(region.channels - done, layout.block - channel % layout.block);
    copy(layout.at(region.image, channel, region.pixel), pixel_major ? done : done * tile.pitch,
         Matrix{region.pixels, run, layout.block, tile.pitch, !pixel_major});
  }
}

template <class Real, class Body>
void with_tensor_type(DType dtype, Body&& body) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kFloat16) return body(Half{});
  }
  body(Real{});
}

}  // namespace

template <class Real>
void read_tile(const void* tensor, DType dtype, const Layout& layout, const Region& region,
               const Tile<Real>& tile) {
  with_tensor_type<Real>(dtype, [&](auto stored) {
    const auto* data = static_cast<const decltype(stored)*>(tensor);
    for_each_matrix(layout, region, tile, [&](int64_t in_tensor, int64_t in_tile, const Matrix& matrix) {
      copy_matrix(data + in_tensor, tile.data + in_tile, matrix,
                  [](Vec<Real> v) ONNXSHIFT_LAMBDA { return v; });
    });
  });
}

template <class Real>
void write_tile(void* tensor, DType dtype, const Layout& layout, const Region& region, const Tile<Real>& tile,
                const Activation& activation) {
  with_tensor_type<Real>(dtype, [&](auto stored) {
    auto* data = static_cast<decltype(stored)*>(tensor);
    for_each_matrix(layout, region, tile, [&](int64_t in_tensor, int64_t in_tile, Matrix matrix) {
      std::swap(matrix.from_pitch, matrix.to_pitch);
      if (matrix.transposed) std::swap(matrix.rows, matrix.columns);
      copy_matrix(tile.data + in_tile, data + in_tensor, matrix,
                  [activation](Vec<Real> v) ONNXSHIFT_LAMBDA { return activate(v, activation); });
    });
  });
}

template void read_tile(const void*, DType, const Layout&, const Region&, const Tile<float>&);
template void read_tile(const void*, DType, const Layout&, const Region&, const Tile<double>&);
template void write_tile(void*, DType, const Layout&, const Region&, const Tile<float>&, const Activation&);
template void write_tile(void*, DType, const Layout&, const Region&, const Tile<double>&, const Activation&);

ONNXSHIFT_TARGET_END
