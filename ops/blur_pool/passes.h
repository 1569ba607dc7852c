// The inner loops of a separable filter: down the rows, then along each row.
//
// A template argument `K` is the number of taps, which then stay in registers, or 0 for any number. Such a
// long filter works on many vectors at once, so that its sums do not wait for one another. Working rows have
// a vector of slack at the end, so only tensors need partial accesses.
#pragma once

#include "blur_pool/setup.h"
#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN

// The taps are whole vectors.
template <class Real>
struct WeightedSum {
  const Real* taps;
  int count;

  ONNXSHIFT_INLINE Vec<Real> tap(int j) const { return load(taps + j * kLanes<Real>); }
  ONNXSHIFT_INLINE static Vec<Real> start(Vec<Real> tap, Vec<Real> value) { return tap * value; }
  ONNXSHIFT_INLINE static Vec<Real> add(Vec<Real> sum, Vec<Real> tap, Vec<Real> value) {
    return sum + tap * value;
  }
};

template <class Real>
struct Maximum {
  int count;

  ONNXSHIFT_INLINE Vec<Real> tap(int) const { return Vec<Real>{}; }
  ONNXSHIFT_INLINE static Vec<Real> start(Vec<Real>, Vec<Real> value) { return value; }
  ONNXSHIFT_INLINE static Vec<Real> add(Vec<Real> best, Vec<Real>, Vec<Real> value) {
    return maximum(best, value);
  }
};

// Gives f(j) for each tap j: computed once, into registers, where K allows.
template <int K, class F>
class PerTap {
 public:
  ONNXSHIFT_INLINE explicit PerTap(F f) : f_(f) {
    ONNXSHIFT_UNROLL for (int j = 0; j < K; ++j) values_[j] = f(j);
  }
  ONNXSHIFT_INLINE auto operator[](int j) const { return K ? values_[j] : f_(j); }

 private:
  F f_;
  decltype(std::declval<F>()(0)) values_[K ? K : 1];
};
template <int K, class F>
ONNXSHIFT_INLINE PerTap<K, F> per_tap(F f) {
  return PerTap<K, F>(f);
}

// Returns a function that fills an array: element v combines read(source(j), v), for every tap j.
template <int K, class Combine>
ONNXSHIFT_INLINE auto reducer(const Combine combine) {
  const auto taps = per_tap<K>([combine](int j) ONNXSHIFT_LAMBDA { return combine.tap(j); });
  return [taps, count = combine.count](auto& results, auto&& source, auto&& read) ONNXSHIFT_LAMBDA {
    constexpr int N = sizeof results / kVectorBytes;
    const auto first = source(0);
    ONNXSHIFT_UNROLL for (int v = 0; v < N; ++v) results[v] = Combine::start(taps[0], read(first, v));
    for (int j = 1; j < (K ? K : count); ++j) {
      const auto from = source(j);
      const auto tap = taps[j];
      ONNXSHIFT_UNROLL for (int v = 0; v < N; ++v) results[v] = Combine::add(results[v], tap, read(from, v));
    }
  };
}

// Calls `body` with a number of taps as its K. Float64 is too rare for a loop of each length.
template <class Real, int... Lengths, class Body>
ONNXSHIFT_INLINE void with_taps(int count, Body&& body) {
  if constexpr (sizeof(Real) == 8) {
    body(std::integral_constant<int, 0>());
  } else {
    with_constant<Lengths..., 0>(count, body);
  }
}

// Covers `count` items with calls of body(first, N): N units of `Unit` items, where N is a constant. A run at
// the end may overlap the one before it. Only a single unit can reach past the end.
template <int Unit, int N, class Body>
ONNXSHIFT_INLINE void for_each_run(int64_t count, Body&& body, int64_t at = 0) {
  constexpr int kNext = N > 2 ? 2 : N - 1;
  const int64_t last = N == 1 ? count - 1 : count - N * Unit;
  for (;; at = last) {
    for (; at <= last; at += N * Unit) body(at, std::integral_constant<int, N>());
    if (last < 0 || count - at <= kNext * Unit) break;
  }
  if constexpr (N > 1) for_each_run<Unit, kNext>(count, body, at);
}
template <int K>
constexpr int kRunVectors = K                    ? 2
                            : kVectorBytes == 64 ? 4
                                                 : 8;

// Where a vertical pass reads: result i combines the rows at offsets[i * advance + j], for each tap j.
template <class T>
struct SourceRows {
  const T* base;
  const T* zeros;  // stands in for kZeroRow
  const int64_t* offsets;
  int64_t advance, width;
  int64_t ahead;  // the bytes from a row to its place in the next band, to fetch that early; or 0
};

template <class T>
struct Rows {
  T* data;
  int64_t pitch, count;

  int64_t bytes() const { return pitch * count * sizeof(T); }
};

template <int Bytes>
ONNXSHIFT_INLINE void prefetch_run(const void* from, int64_t ahead) {
  ONNXSHIFT_UNROLL for (int at = 0; at < Bytes; at += 64) prefetch(uintptr_t(from) + ahead + at);
}

template <int K, class Combine, class T>
__attribute__((noinline)) void filter_down(const Combine combine, const SourceRows<T> from,
                                           const Rows<RealOf<T>> to) {
  using Real = RealOf<T>;
  constexpr int L = kLanes<Real>;
  const auto reduce = reducer<K>(combine);
  for (int64_t i = 0; i < to.count; ++i) {
    const int64_t* const offsets = from.offsets + i * from.advance;
    const auto rows = per_tap<K>([&](int j) ONNXSHIFT_LAMBDA {
      return __builtin_expect(offsets[j] == kZeroRow, 0) ? from.zeros : from.base + offsets[j];
    });
    Real* const target = to.data + i * to.pitch;
    // At a stride of 2, the last two rows are those that no earlier result has read.
    const int count = K ? K : combine.count;
    const T *const last = rows[count - 1], *const before = rows[std::max(count - 2, 0)];
    for_each_run<L, kRunVectors<K>>(from.width, [&](int64_t x, auto vectors) ONNXSHIFT_LAMBDA {
      constexpr int N = vectors;
      if (from.ahead) {
        prefetch_run<N * L * sizeof(T)>(last + x, from.ahead);
        prefetch_run<N * L * sizeof(T)>(before + x, from.ahead);
      }
      // A row that fills a vector ends with a whole one too.
      if (N == 1 && from.width >= L) x = std::min(x, from.width - L);
      Vec<Real> results[N];
      reduce(
          results, [&](int j) ONNXSHIFT_LAMBDA { return rows[j] + x; },
          [&](const T* at, int v)
              ONNXSHIFT_LAMBDA { return N > 1 ? load(at + v * L) : load_up_to(at, from.width); });
      ONNXSHIFT_UNROLL for (int v = 0; v < N; ++v) store(target + x + v * L, results[v]);
    });
  }
}

// Combines taps that are `block` elements apart, at every element of the rows.
template <int K, class Combine, class Real>
__attribute__((noinline)) void filter_along(const Combine combine, const Rows<Real> from, const Rows<Real> to,
                                            int64_t width, int64_t block) {
  constexpr int L = kLanes<Real>;
  const auto reduce = reducer<K>(combine);
  for (int64_t i = 0; i < to.count; ++i) {
    const Real* const row = from.data + i * from.pitch;
    Real* const target = to.data + i * to.pitch;
    for_each_run<L, kRunVectors<K>>(round_up(width, L), [&](int64_t x, auto vectors) ONNXSHIFT_LAMBDA {
      constexpr int N = vectors;
      Vec<Real> results[N];
      reduce(
          results, [&](int j) ONNXSHIFT_LAMBDA { return row + x + j * block; },
          [&](const Real* at, int v) ONNXSHIFT_LAMBDA { return load(at + v * L); });
      ONNXSHIFT_UNROLL for (int v = 0; v < N; ++v) store(target + x + v * L, results[v]);
    });
  }
}

// What turns a filtered value into an output. Scale and bias begin at the block's first channel.
template <class Real>
struct Finish {
  const Real *scale, *bias;
  Activation activation;
};

// The even lanes of the first vector, and the odd ones of the second.
template <class Real>
struct EvenThenOdd {
  static constexpr int source(int lane) { return lane + lane % 2 * kLanes<Real>; }
};

// The blur along rows of single-channel pixels: a vector holds neighbouring outputs.
// At a stride of 2, each vector of taps holds two of them in turn, and neighbouring lanes are added at the
// end. K then counts the pairs, and a last tap without a partner follows them if `has_single`.
template <int K, int Stride, class T>
__attribute__((noinline)) void blur_along_plane(const WeightedSum<RealOf<T>> combine, bool has_single,
                                                const Rows<RealOf<T>> from, const Rows<T> to, int64_t outputs,
                                                const Finish<RealOf<T>>& finish) {
  using Real = RealOf<T>;
  constexpr int L = kLanes<Real>;
  const auto reduce = reducer<K>(combine);
  const Vec<Real> scale = splat(*finish.scale), bias = splat(*finish.bias);
  const Activation activation = finish.activation;
  for (int64_t i = 0; i < to.count; ++i) {
    const Real* const row = from.data + i * from.pitch;
    T* const target = to.data + i * to.pitch;
    for_each_run<L, K ? 2 : 4>(outputs, [&](int64_t x, auto vectors) ONNXSHIFT_LAMBDA {
      constexpr int N = vectors;
      if (N == 1 && outputs >= L) x = std::min(x, outputs - L);
      prefetch_run<N * L * sizeof(T)>(target + x, to.bytes());
      const auto source = [&](int j) ONNXSHIFT_LAMBDA { return row + (x + j) * Stride; };
      Vec<Real> sums[N * Stride];
      reduce(sums, source, [&](const Real* at, int v) ONNXSHIFT_LAMBDA { return load(at + v * L); });
      if (Stride == 2 && has_single) {
        const Vec<Real> tap = combine.tap(combine.count);
        ONNXSHIFT_UNROLL for (int v = 0; v < N * Stride; ++v) {
          const Vec<Real> added = sums[v] + tap * load(source(combine.count) + v * L);
          sums[v] = shuffle<EvenThenOdd<Real>, Real>(added, sums[v]);
        }
      }
      ONNXSHIFT_UNROLL for (int v = 0; v < N; ++v) {
        const Vec<Real> low = sums[v * Stride], high = sums[v * Stride + Stride - 1];
        const Vec<Real> sum =
            Stride == 1 ? low
                        : shuffle<Alternate<0>, Real>(low, high) + shuffle<Alternate<1>, Real>(low, high);
        const Vec<Real> result = activate(sum * scale + bias, activation);
        N > 1 ? store(target + x + v * L, result) : store_up_to(target + x, result, outputs);
      }
    });
  }
}

// The blur along rows whose pixels hold `block` channels: a vector holds channels of one output.
template <int K, class T>
__attribute__((noinline)) void blur_along_blocks(const WeightedSum<RealOf<T>> combine,
                                                 const Rows<RealOf<T>> from, const Rows<T> to,
                                                 int64_t outputs, int stride, int64_t block,
                                                 const Finish<RealOf<T>>& finish) {
  using Real = RealOf<T>;
  constexpr int L = kLanes<Real>;
  const auto reduce = reducer<K>(combine);
  const Activation activation = finish.activation;
  constexpr int kPixels = K ? 2 : 4;
  const int64_t step = stride * block, ahead = to.bytes();
  // Last channels first: a vector may then spill into the next pixels, whose own stores come later.
  for (int64_t c = (block - 1) / L * L; c >= 0; c -= L) {
    const Vec<Real> scale = load(finish.scale + c), bias = load(finish.bias + c);
    const int64_t whole = outputs - (c + L <= block ? 0 : std::min(outputs, ceil_div(c + L, block) - 1));
    for (int64_t i = 0; i < to.count; ++i) {
      const Real* const row = from.data + i * from.pitch + c;
      T* const target = to.data + i * to.pitch + c;
      const auto blur = [&](int64_t x, auto pixels) ONNXSHIFT_LAMBDA {
        constexpr int N = pixels;
        Vec<Real> sums[N];
        reduce(
            sums, [&](int j) ONNXSHIFT_LAMBDA { return row + x * step + j * block; },
            [&](const Real* at, int v) ONNXSHIFT_LAMBDA { return load(at + v * step); });
        ONNXSHIFT_UNROLL for (int v = 0; v < N; ++v) {
          T* const at = target + (x + v) * block;
          const Vec<Real> result = activate(sums[v] * scale + bias, activation);
          prefetch(uintptr_t(at) + ahead);
          N > 1 ? store(at, result) : store_up_to(at, result, (outputs - x) * block - c);
        }
      };
      int64_t x = 0;
      for (; x + kPixels <= whole; x += kPixels) blur(x, std::integral_constant<int, kPixels>());
      for (; x < outputs; ++x) blur(x, std::integral_constant<int, 1>());
    }
  }
}

ONNXSHIFT_TARGET_END
