// The inner loops of a separable filter: down the rows, then along each row.
//
// A template argument `K` is the number of taps, or 0 where that is known only at run time. Working rows
// have a vector of slack at the end, so only tensors need partial accesses.
#pragma once

#include "blur_pool/setup.h"
#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN

// Gives f(j) for each tap j: computed once, into registers, where K allows.
template <int K, class F>
class PerTap {
 public:
  ONNXSHIFT_INLINE explicit PerTap(F f) : f_(f) {
    unroll<K>([&](auto j) ONNXSHIFT_LAMBDA { values_[j] = f(j); });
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

template <class Real>
struct WeightedSum {
  const Real* taps;
  int count;

  // Returns a function that combines value(0) to value(count - 1).
  template <int K>
  ONNXSHIFT_INLINE auto reducer() const {
    const auto weights = per_tap<K>([taps = taps](int j) ONNXSHIFT_LAMBDA { return splat(taps[j]); });
    return [weights, count = K ? K : count](auto&& value) ONNXSHIFT_LAMBDA {
      Vec<Real> sum = weights[0] * value(0);
#pragma GCC unroll 4
      for (int j = 1; j < count; ++j) sum += weights[j] * value(j);
      return sum;
    };
  }
};

template <class Real>
struct Maximum {
  int count;

  template <int K>
  ONNXSHIFT_INLINE auto reducer() const {
    return [count = K ? K : count](auto&& value) ONNXSHIFT_LAMBDA {
      Vec<Real> best = value(0);
#pragma GCC unroll 4
      for (int j = 1; j < count; ++j) best = maximum(best, value(j));
      return best;
    };
  }
};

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

template <int K, class Combine, class T>
void filter_down(const Combine& combine, const SourceRows<T> from, const Rows<RealOf<T>> to) {
  constexpr int L = kLanes<RealOf<T>>;
  const auto reduce = combine.template reducer<K>();
  const int64_t whole = from.width / L * L;
  const int rest = from.width - whole;
  for (int64_t i = 0; i < to.count; ++i) {
    const auto rows = per_tap<K>([&](int j) ONNXSHIFT_LAMBDA {
      const int64_t offset = from.offsets[i * from.advance + j];
      return offset == kZeroRow ? from.zeros : from.base + offset;
    });
    RealOf<T>* target = to.data + i * to.pitch;
    // At a stride of 2, the last two rows are those that no earlier result has read.
    const int last = (K ? K : combine.count) - 1;
    const uintptr_t later[] = {uintptr_t(rows[last]) + from.ahead,
                               uintptr_t(rows[last - (last > 0)]) + from.ahead};
    for (int64_t x = 0; x < whole; x += L) {
      if (from.ahead) prefetch(later[0] + x * sizeof(T)), prefetch(later[1] + x * sizeof(T));
      store(target + x, reduce([&](int j) ONNXSHIFT_LAMBDA { return load(rows[j] + x); }));
    }
    if (rest) {
      store(target + whole,
            reduce([&](int j) ONNXSHIFT_LAMBDA { return load_first(rows[j] + whole, rest); }));
    }
  }
}

// The dense max along rows whose pixels are `block` elements apart.
template <int K, class Real>
void max_along(const Maximum<Real>& combine, const Rows<Real> from, const Rows<Real> to, int64_t width,
               int64_t block) {
  const auto reduce = combine.template reducer<K>();
  for (int64_t i = 0; i < to.count; ++i) {
    const Real* row = from.data + i * from.pitch;
    Real* target = to.data + i * to.pitch;
    for (int64_t x = 0; x < width; x += kLanes<Real>) {
      store(target + x, reduce([&](int j) ONNXSHIFT_LAMBDA { return load(row + x + j * block); }));
    }
  }
}

// What turns a filtered value into an output. Scale and bias begin at the block's first channel.
template <class Real>
struct Finish {
  const Real *scale, *bias;
  Activation activation;
};

// The blur along rows of single-channel pixels: a vector holds neighbouring outputs.
// `Stride` is 1, 2, or 0 for any other.
template <int K, int Stride, class T>
void blur_along_plane(const WeightedSum<RealOf<T>>& combine, const Rows<RealOf<T>> from, const Rows<T> to,
                      int64_t outputs, int stride, const Finish<RealOf<T>> finish) {
  using Real = RealOf<T>;
  constexpr int L = kLanes<Real>;
  const auto reduce = combine.template reducer<K>();
  const Vec<Real> scale = splat(*finish.scale), bias = splat(*finish.bias);
  const auto filtered = [&](const Real* at) ONNXSHIFT_LAMBDA {
    return reduce([&](int j) ONNXSHIFT_LAMBDA {
      if (Stride != 2) return load(at + j);
      const Vec<Real> low = load(at + (j & ~1)), high = load(at + (j & ~1) + L);
      return j & 1 ? shuffle<Alternate<1>, Real>(low, high) : shuffle<Alternate<0>, Real>(low, high);
    });
  };
  if constexpr (Stride == 0) {
    // Filter every position in place, then keep each stride-th: far cheaper than a gather for each tap.
    for (int64_t i = 0; i < to.count; ++i) {
      Real* row = from.data + i * from.pitch;
      const int64_t step = stride > L ? stride : L;
      for (int64_t x = 0; x <= (outputs - 1) * stride; x += step) store(row + x, filtered(row + x));
      for (int64_t x = 0; x < outputs; ++x) row[x] = row[x * stride];
    }
  }
  for (int64_t i = 0; i < to.count; ++i) {
    const Real* row = from.data + i * from.pitch;
    T* target = to.data + i * to.pitch;
    const auto result = [&](int64_t x) ONNXSHIFT_LAMBDA {
      return activate((Stride ? filtered(row + x * Stride) : load(row + x)) * scale + bias,
                      finish.activation);
    };
    int64_t x = 0;
    for (; x + L <= outputs; x += L) {
      prefetch(uintptr_t(target + x) + to.bytes());
      store(target + x, result(x));
    }
    if (x < outputs) store_first(target + x, result(x), outputs - x);
  }
}

// The blur along rows whose pixels hold `block` channels: a vector holds channels of one output.
template <int K, class T>
void blur_along_blocks(const WeightedSum<RealOf<T>>& combine, const Rows<RealOf<T>> from, const Rows<T> to,
                       int64_t outputs, int stride, int64_t block, const Finish<RealOf<T>> finish) {
  using Real = RealOf<T>;
  constexpr int L = kLanes<Real>;
  const auto reduce = combine.template reducer<K>();
  for (int64_t i = 0; i < to.count; ++i) {
    // Last channels first: a vector may then spill into the next pixel, whose own store comes later.
    for (int64_t c = (block - 1) / L * L; c >= 0; c -= L) {
      const Vec<Real> scale = load(finish.scale + c), bias = load(finish.bias + c);
      const Real* source = from.data + i * from.pitch + c;
      T *target = to.data + i * to.pitch + c, *const end = to.data + i * to.pitch + outputs * block;
      for (int64_t x = 0; x < outputs; ++x, source += stride * block, target += block) {
        const Vec<Real> sum = reduce([&](int j) ONNXSHIFT_LAMBDA { return load(source + j * block); });
        prefetch(uintptr_t(target) + to.bytes());
        store_up_to(target, activate(sum * scale + bias, finish.activation), end - target);
      }
    }
  }
}

ONNXSHIFT_TARGET_END
