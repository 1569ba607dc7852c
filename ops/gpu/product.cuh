// A block's tile of a matrix product, on tensor cores or on the plain units.
//
// The tile is `Rows` by kTileColumns, and each of the eight warps owns a quarter of its rows and half of
// its columns. Both operands lie in shared memory as one line for each row, and then one for each column.
// A line holds the kLinePacks packs of depth of one step.
#pragma once

#include <mma.h>

#include "gpu/pack.cuh"

namespace onnxshift::gpu {

constexpr int kTileColumns = 64, kLinePacks = 8;

// Where the packs of the lines lie. Here each line has one spare pack, so eight lines share no bank.
template <int Rows>
struct SpacedLines {
  static constexpr int kPitch = kLinePacks + 1, kPacks = (Rows + kTileColumns) * kPitch;
  static ONNXSHIFT_DEVICE int at(int line, int pack) { return line * kPitch + pack; }
};

// The PTX ISA wants each line of a `wmma` matrix aligned to its fragment's size: 16 bytes for TF32, but 32
// for float16 and for the sums. A second spare pack would outgrow the shared memory of sm_75, so here each
// pair of packs is a matrix of its own. A spare pair follows it, so that the packs of a line share no bank.
template <int Rows>
struct PairedLines {
  static constexpr int kPitch = 2, kMatrix = (Rows + kTileColumns + 1) * kPitch,
                       kPacks = kLinePacks / 2 * kMatrix;
  static ONNXSHIFT_DEVICE int at(int line, int pack) {
    return (pack >> 1) * kMatrix + line * kPitch + (pack & 1);
  }
};

// The tensor cores would cut off the low bits instead, which shrinks every product.
ONNXSHIFT_DEVICE float round_to_tf32(float value) {
  const float rounded = __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fffu);
  return value == value ? rounded : __uint_as_float(0x7fc00000);
}

// Where a product is stored in shared memory. One stride is 1, and the other is a multiple of kSumPadding.
constexpr int kSumPadding = 8;
struct TileStrides {
  int row, column;
};

ONNXSHIFT_DEVICE int first_row_of_warp(int rows) { return threadIdx.x / kWarp / 2 * (rows / 4); }
ONNXSHIFT_DEVICE int first_column_of_warp() { return threadIdx.x / kWarp % 2 * (kTileColumns / 2); }

// Exact products, by fused multiply-add. A warp's lanes are 4 rows by 8 columns.
template <class T, int Rows>
struct PlainProduct {
  using Element = T;
  using Lines = SpacedLines<Rows>;
  static constexpr int kRows = Rows;
  static constexpr bool kTf32 = false, kCompiled = true;
  static constexpr int kOwnRows = Rows / 16, kOwnColumns = kTileColumns / 16;
  T sums[kOwnRows][kOwnColumns] = {};

  static ONNXSHIFT_DEVICE int row(int i) { return first_row_of_warp(Rows) + threadIdx.x % kWarp / 8 + 4 * i; }
  static ONNXSHIFT_DEVICE int column(int j) { return first_column_of_warp() + threadIdx.x % 8 + 8 * j; }

  // Adds `packs` packs of depth.
  ONNXSHIFT_DEVICE void add(const Pack<T>* rows, const Pack<T>* columns, int packs) {
    rows += Lines::at(row(0), 0);
    columns += Lines::at(column(0), 0);
#pragma unroll 1
    for (int pack = 0; pack < packs; ++pack, ++rows, ++columns) {
      Pack<T> right[kOwnColumns];
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) right[j] = columns[Lines::at(8 * j, 0)];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const Pack<T> left = rows[Lines::at(4 * i, 0)];
#pragma unroll
        for (int lane = 0; lane < kLanes<T>; ++lane) {
#pragma unroll
          for (int j = 0; j < kOwnColumns; ++j) sums[i][j] += left[lane] * right[j][lane];
        }
      }
    }
  }

  ONNXSHIFT_DEVICE void store(T* tile, TileStrides strides) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j)
        tile[row(i) * strides.row + column(j) * strides.column] = sums[i][j];
    }
  }
};

// float16, or float32 that is already rounded to TF32, summed in float32.
template <class T, int Rows>
struct TensorProduct {
  using Element = T;
  using Lines = std::conditional_t<std::is_same_v<T, float>, SpacedLines<Rows>, PairedLines<Rows>>;
  static constexpr int kRows = Rows;
  static constexpr bool kTf32 = std::is_same_v<T, float>, kCompiled = true;
  static constexpr int kSide = 16, kDepth = 2 * kLanes<T>, kPitch = Lines::kPitch * kLanes<T>;
  static constexpr int kOwnRows = Rows / 4 / kSide, kOwnColumns = kTileColumns / 2 / kSide;
  template <class Use, class... Rest>
  using Fragment = nvcuda::wmma::fragment<Use, kSide, kSide, kDepth, Rest...>;
  Fragment<nvcuda::wmma::accumulator, float> sums[kOwnRows][kOwnColumns];

  ONNXSHIFT_DEVICE TensorProduct() {
#pragma unroll
    for (int n = 0; n < kOwnRows * kOwnColumns; ++n) {
      nvcuda::wmma::fill_fragment(sums[n / kOwnColumns][n % kOwnColumns], 0.0f);
    }
  }

  // Adds an even number of packs of depth.
  ONNXSHIFT_DEVICE void add(const Pack<T>* rows, const Pack<T>* columns, int packs);

  ONNXSHIFT_DEVICE void store(float* tile, TileStrides strides) const {
    using namespace nvcuda::wmma;
    tile += first_row_of_warp(Rows) * strides.row + first_column_of_warp() * strides.column;
#pragma unroll
    for (int n = 0; n < kOwnRows * kOwnColumns; ++n) {
      const int i = n / kOwnColumns, j = n % kOwnColumns;
      store_matrix_sync(tile + (i * strides.row + j * strides.column) * kSide, sums[i][j],
                        strides.row * strides.column, strides.column == 1 ? mem_row_major : mem_col_major);
    }
  }
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
// TF32 came with sm_80. Older code holds an empty kernel, which `has_tf32` keeps from being launched.
template <int Rows>
struct TensorProduct<float, Rows> {
  using Element = float;
  using Lines = SpacedLines<Rows>;
  static constexpr int kRows = Rows;
  static constexpr bool kTf32 = true, kCompiled = false;
};
template <class T>
using Operand = T;
#else
template <class T>
using Operand = std::conditional_t<std::is_same_v<T, float>, nvcuda::wmma::precision::tf32, T>;
#endif

template <int Pitch, class Fragment, class T>
ONNXSHIFT_DEVICE void load_operand(Fragment& fragment, const T* lines) {
#if __CUDA_ARCH__ >= 800
  // What load_matrix_sync emits, but for `.shared`. For TF32 nvcc leaves that out, and each of the loads
  // then computes a 64-bit address.
#define ONNXSHIFT_LOAD_TF32(matrix)                                                    \
  asm volatile("wmma.load." matrix ".m16n16k8.shared.tf32 {%0, %1, %2, %3}, [%4], %5;" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])        \
               : "r"(unsigned(__cvta_generic_to_shared(lines))), "n"(Pitch)            \
               : "memory")
  if constexpr (std::is_same_v<T, float>) {
    using namespace nvcuda::wmma;
    unsigned words[4];
    if constexpr (std::is_same_v<Fragment,
                                 nvcuda::wmma::fragment<matrix_a, 16, 16, 8, precision::tf32, row_major>>) {
      ONNXSHIFT_LOAD_TF32("a.sync.aligned.row");
    } else {
      ONNXSHIFT_LOAD_TF32("b.sync.aligned.col");
    }
    static_assert(Fragment::num_elements == 4);
#pragma unroll
    for (int n = 0; n < 4; ++n) fragment.x[n] = __uint_as_float(words[n]);
  } else
#endif
    nvcuda::wmma::load_matrix_sync(fragment, lines, Pitch);
}

// Asks about the code that the driver chose, which can be older than the device.
template <class Params>
bool has_tf32(void (*kernel)(Params)) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion >= 80;
}

template <class T, int Rows>
ONNXSHIFT_DEVICE void TensorProduct<T, Rows>::add(const Pack<T>* rows, const Pack<T>* columns, int packs) {
  using namespace nvcuda::wmma;
  const T* left_lines = reinterpret_cast<const T*>(rows) + first_row_of_warp(Rows) * kPitch;
  const T* right_lines = reinterpret_cast<const T*>(columns) + first_column_of_warp() * kPitch;
#pragma unroll
  for (int pack = 0; pack < packs; pack += 2) {
    const int depth = Lines::at(0, pack) * kLanes<T>;
    Fragment<matrix_b, Operand<T>, col_major> right[kOwnColumns];
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) {
      load_operand<kPitch>(right[j], right_lines + j * kSide * kPitch + depth);
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      Fragment<matrix_a, Operand<T>, row_major> left;
      load_operand<kPitch>(left, left_lines + i * kSide * kPitch + depth);
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) mma_sync(sums[i][j], left, right[j], sums[i][j]);
    }
  }
}

}  // namespace onnxshift::gpu
