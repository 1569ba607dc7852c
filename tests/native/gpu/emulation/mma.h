// Tensor cores for the emulation. See machine.h.
//
// A fragment's layout is opaque, so here lane 0 holds the whole matrix. Every operation is a meeting of the
// warp, which checks what the CUDA programming guide demands of the arguments.
#pragma once

#include <type_traits>

#include "cuda_fp16.h"
#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static_assert(M == 16 && N == 16);
  static_assert(std::is_same_v<Use, accumulator> || K == (std::is_same_v<T, precision::tf32> ? 8 : 16));
  static constexpr int kRows = std::is_same_v<Use, matrix_b> ? K : M,
                       kColumns = std::is_same_v<Use, matrix_a> ? K : N;
  static constexpr layout_t kLayout = std::is_same_v<Layout, row_major> ? mem_row_major : mem_col_major;
  using Stored = std::conditional_t<std::is_same_v<T, __half>, __half, float>;
  // What a lane holds on a device. The PTX ISA wants every line in memory aligned to that.
  static constexpr size_t kBytes = std::is_same_v<T, precision::tf32> ? 16 : 32;
  float matrix[kRows][kColumns];
};

namespace detail {

// The bounds are checked once for a whole matrix.
#define EMULATION_UNCHECKED __attribute__((no_sanitize("address", "undefined")))

template <class Fragment, bool Store>
struct Access {
  Fragment* fragment;
  typename Fragment::Stored* memory;
  unsigned pitch;
  layout_t layout;

  static EMULATION_UNCHECKED void run(void* const* lanes) {
    const Access first = *static_cast<Access*>(lanes[0]);
    for (int n = 0; n < emulation::kWarp; ++n) {
      const Access& lane = *static_cast<Access*>(lanes[n]);
      if (lane.memory != first.memory || lane.pitch != first.pitch || lane.layout != first.layout) {
        emulation::fault("the lanes of a warp disagree on a matrix");
      }
    }
    const int swapped = sizeof *memory == 4 && !Store && emulation::device.defect == "tf32-load";
    const size_t row_step = first.layout == mem_row_major ? first.pitch : 1,
                 column_step = first.pitch / row_step;
    const size_t last = (Fragment::kRows - 1) * row_step + (Fragment::kColumns - 1) * column_step;
    emulation::expect(reinterpret_cast<uintptr_t>(first.memory) % 32 == 0, "a matrix is misaligned");
    emulation::expect(first.pitch * sizeof *memory % Fragment::kBytes == 0,
                      "a matrix's lines are misaligned");
    emulation::expect(emulation::in_shared_memory(first.memory, (last + 1) * sizeof *memory),
                      "a matrix ends outside shared memory");
    for (int i = 0; i < Fragment::kRows; ++i) {
      for (int j = 0; j < Fragment::kColumns; ++j) {
        auto& stored = first.memory[i * row_step + (j ^ swapped) * column_step];
        auto& held = first.fragment->matrix[i][j];
        if constexpr (Store) {
          stored = held;
        } else if constexpr (sizeof stored == 2) {
          held = float(stored);
        } else {  // TF32 ignores the low bits
          reinterpret_cast<uint32_t&>(held) = reinterpret_cast<uint32_t&>(stored) & ~0x1fffu;
        }
      }
    }
  }
};

template <class Sum, class Left, class Right>
struct Multiplication {
  Sum* result;
  const Left* left;
  const Right* right;
  const Sum* addend;

  static EMULATION_UNCHECKED void run(void* const* lanes) {
    using Row = float __attribute__((vector_size(16 * sizeof(float)), aligned(sizeof(float))));
    const Multiplication first = *static_cast<Multiplication*>(lanes[0]);
    for (int i = 0; i < Sum::kRows; ++i) {
      Row sum = *reinterpret_cast<const Row*>(first.addend->matrix[i]);
      for (int k = 0; k < Left::kColumns; ++k) {
        sum += first.left->matrix[i][k] * *reinterpret_cast<const Row*>(first.right->matrix[k]);
      }
      *reinterpret_cast<Row*>(first.result->matrix[i]) = sum;
    }
  }
};

template <class Operation>
void meet(Operation operation) {
  emulation::meet_warp(Operation::run, &operation);
}

}  // namespace detail

template <class Fragment>
void fill_fragment(Fragment& fragment, float value) {
  if (threadIdx.x % emulation::kWarp) return;
  for (auto& row : fragment.matrix) {
    for (float& element : row) element = value;
  }
}

template <class Fragment>
void load_matrix_sync(Fragment& fragment, const typename Fragment::Stored* memory, unsigned pitch) {
  emulation::expect(sizeof *memory == 2 || emulation::device.architecture >= 80, "this device has no TF32");
  detail::meet(detail::Access<Fragment, false>{&fragment, const_cast<typename Fragment::Stored*>(memory),
                                               pitch, Fragment::kLayout});
}

template <class Fragment>
void store_matrix_sync(float* memory, const Fragment& fragment, unsigned pitch, layout_t layout) {
  detail::meet(detail::Access<const Fragment, true>{&fragment, memory, pitch, layout});
}

template <class Sum, class Left, class Right>
void mma_sync(Sum& result, const Left& left, const Right& right, const Sum& addend) {
  detail::meet(detail::Multiplication<Sum, Left, Right>{&result, &left, &right, &addend});
}

}  // namespace nvcuda::wmma
