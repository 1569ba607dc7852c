// Turns a query's locations and weights into the corners that it reads. Vectors run along the points of all
// its heads, so they are full however few points a head has.
#pragma once

#include <algorithm>
#include <limits>

#include "core/scratch.h"
#include "deform_attention/problem.h"
#include "simd/exponential.h"
#include "simd/shuffle.h"

ONNXSHIFT_TARGET_BEGIN

// A vector of points. Corners are in the order top left, top right, bottom left, bottom right.
template <class Real>
struct Corners {
  // Bytes from a head of zeros, so that a corner outside its level reads no pixel and needs no branch.
  uint64_t places[4][kLanes<Real>];
  Real weights[4][kLanes<Real>];
};

// What is the same in every query, for a vector of points.
template <class Real>
struct PointFacts {
  Real gain[2][kLanes<Real>], shift[2][kLanes<Real>], size[2][kLanes<Real>];
  IntOf<Real> width[kLanes<Real>];
  IntOf<Real> entry[2][kLanes<Real>];  // its x among a query's values of `reference`, and of `scale`
  uint64_t first[kLanes<Real>], row[kLanes<Real>];  // bytes to its level and head, and to the next row
};

template <class Real>
const PointFacts<Real>* describe_points(const AttentionProblem& problem, Scratch& scratch) {
  constexpr int L = kLanes<Real>;
  const int64_t vectors = ceil_div(int64_t{problem.heads} * problem.points, L);
  const uint64_t head_bytes = problem.width * size_of(problem.dtype),
                 pixel_bytes = problem.heads * head_bytes;
  PointFacts<Real>* all = scratch.take<PointFacts<Real>>(vectors);
  all[vectors - 1] = {};  // The spare lanes belong to a level of no pixels.
  for (int64_t head = 0, n = 0; head < problem.heads; ++head) {
    for (int point = 0, l = 0; point < problem.points; ++point, ++n) {
      l += point == problem.levels[l].end;
      const Level& level = problem.levels[l];
      PointFacts<Real>& facts = all[n / L];
      const int lane = n % L;
      for (int a = 0; a < 2; ++a) {
        facts.gain[a][lane] = problem.gain(level.size[a]);
        facts.shift[a][lane] = problem.shift(level.size[a]) + 1;
        facts.size[a][lane] = level.size[a];
        const PointOperand& operand = a ? problem.scale : problem.reference;
        facts.entry[a][lane] = 2 * (head * operand.head + l * operand.level + point * operand.point);
      }
      facts.width[lane] = level.size[0];
      facts.first[lane] = level.start * pixel_bytes + head * head_bytes;
      facts.row[lane] = level.size[0] * pixel_bytes;
    }
  }
  return all;
}

template <int Distance>
struct Opposite {
  static constexpr int source(int lane) { return lane ^ Distance; }
};

// The first `count` lanes each get the combination of all of them. The others must be neutral.
template <class Real, int Distance = 1, class Combine>
ONNXSHIFT_INLINE Vec<Real> across_lanes(Vec<Real> v, int count, Combine combine) {
  if constexpr (Distance < kLanes<Real>) {
    if (Distance >= count) return v;
    return across_lanes<Real, 2 * Distance>(combine(v, shuffle<Opposite<Distance>, Real>(v, v)), count,
                                            combine);
  }
  return v;
}

// Each lane of one half of a vector, followed by itself, or by a lane of the second vector.
template <int Half, bool Twice>
struct Widening {
  static constexpr int L = kLanes<int32_t>;
  static constexpr int source(int lane) { return Half * L / 2 + lane / 2 + (Twice ? 0 : lane % 2 * L); }
};

template <class T>
class Locator {
  using Real = RealOf<T>;
  using V = Vec<Real>;
  using Ints = Vec<IntOf<Real>>;
  static constexpr int L = kLanes<Real>, kWide = kLanes<uint64_t>;

 public:
  // `zeros` is what the corners' places count from.
  Locator(const AttentionProblem& problem, const PointFacts<Real>* facts, const T* zeros, Scratch& scratch)
      : problem_(problem),
        facts_(facts),
        zeros_(uintptr_t(zeros)),
        count_(int64_t{problem.heads} * problem.points),
        vectors_(ceil_div(count_, L)),
        shares_(scratch.take<Real>((vectors_ + 1) * L)),
        operands_{{scratch.take<V>(2 * vectors_)}, {scratch.take<V>(2 * vectors_)}} {
    std::fill_n(shares_, (vectors_ + 1) * L, Real(0));
    for (int64_t n = 0; n < 2 * vectors_; ++n)
      operands_[0].values[n] = V{}, operands_[1].values[n] = splat(Real(1));
  }

  int64_t vectors() const { return vectors_; }

  // With a softmax, the weights of each head still lack the factor in `factors`. It also fetches the
  // inputs of the `next` query.
  void locate(int64_t image, int64_t query, int64_t next, Corners<Real>* corners, Real* factors) {
    const int64_t first = (image * problem_.queries + query) * count_;
    const T* locations = static_cast<const T*>(problem_.locations) + 2 * first;
    const T* weights = static_cast<const T*>(problem_.weights) + first;
    spread(0, problem_.reference, image, query, next);
    spread(1, problem_.scale, image, query, next);
    const bool softmax = problem_.softmax;
    if (softmax) exponentiate(weights, factors);
    const uint64_t pixel_bytes = sizeof(T) * problem_.heads * problem_.width;
    const uint64_t origin = uintptr_t(problem_.value) + image * problem_.pixels * pixel_bytes - zeros_;
    const V *reference = operands_[0].values, *scale = operands_[1].values;
    const PointFacts<Real>* all = facts_;
    const Real* shares = shares_;
    const int64_t ahead = (next - query) * count_ * sizeof(T);
    for (int64_t n = 0, left = count_; left > 0; ++n, left -= L) {
      const PointFacts<Real>& facts = all[n];
      prefetch<kSecondLevel>(uintptr_t(locations + 2 * n * L) + 2 * ahead);
      prefetch<kSecondLevel>(uintptr_t(locations + 2 * n * L) + 2 * ahead + L * sizeof(T));
      prefetch<kSecondLevel>(uintptr_t(weights + n * L) + ahead);
      const V low = load_up_to(locations + 2 * n * L, 2 * left);
      const V high = 2 * left > L ? load_up_to(locations + (2 * n + 1) * L, 2 * left - L) : V{};
      V x = shuffle<Alternate<0>, Real>(low, high), y = shuffle<Alternate<1>, Real>(low, high);
      x = (x * scale[2 * n] + reference[2 * n]) * load(facts.gain[0]) + load(facts.shift[0]);
      y = (y * scale[2 * n + 1] + reference[2 * n + 1]) * load(facts.gain[1]) + load(facts.shift[1]);
      const V share = softmax ? load(shares + n * L) : load_up_to(weights + n * L, left);
      find_corners(facts, x, y, share, origin, pixel_bytes, corners[n]);
    }
  }

 private:
  struct Side {
    Ints high, has_low, has_high;  // the second neighbour, and whether each is inside
    V fraction;
  };

  // `position` counts from pixel -1, so truncation finds the second neighbour. NaN has neither.
  static ONNXSHIFT_INLINE Side side(V position, V size) {
    const V end = size + 1;
    position = position > V{} ? position : V{};
    position = position < end ? position : end;
    const Ints high = __builtin_convertvector(position, Ints);
    // Signs of differences, which are never -0.
    const auto less = [](V a, V b) ONNXSHIFT_LAMBDA { return Ints(a - b) >> (8 * sizeof(Real) - 1); };
    return {high, less(position, end) & ~less(position, splat(Real(1))),
            less(V{}, position) & less(position, size), position - __builtin_convertvector(high, V)};
  }

  // Half of a mask, or of numbers that are not negative, in 64 bits.
  template <int Half, bool IsMask>
  static ONNXSHIFT_INLINE Vec<uint64_t> widened(Ints values) {
    if constexpr (L == kWide) {
      return Vec<uint64_t>(values);
    } else {
      return Vec<uint64_t>(shuffle<Widening<Half, IsMask>, int32_t>(values, Ints{}));
    }
  }

  static ONNXSHIFT_INLINE void find_corners(const PointFacts<Real>& facts, V x, V y, V share, uint64_t origin,
                                            uint64_t pixel_bytes, Corners<Real>& corners) {
    const Side across = side(x, load(facts.size[0])), down = side(y, load(facts.size[1]));
    const V top = (1 - down.fraction) * share, bottom = down.fraction * share;
    store(corners.weights[0], top * (1 - across.fraction));
    store(corners.weights[1], top * across.fraction);
    store(corners.weights[2], bottom * (1 - across.fraction));
    store(corners.weights[3], bottom * across.fraction);
    const Ints last = down.high * load(facts.width) + across.high;
    unroll<L / kWide>([&](auto half) ONNXSHIFT_LAMBDA {
      constexpr int kAt = half * kWide;
      const auto mask = [](Ints inside) ONNXSHIFT_LAMBDA { return widened<kAt / kWide, true>(inside); };
      const Vec<uint64_t> left = mask(across.has_low), right = mask(across.has_high);
      const Vec<uint64_t> above = mask(down.has_low), below = mask(down.has_high);
      const Vec<uint64_t> lower =
          widened<half, false>(last) * pixel_bytes + (load(facts.first + kAt) + origin);
      const Vec<uint64_t> upper = lower - load(facts.row + kAt);
      store(corners.places[0] + kAt, (upper - pixel_bytes) & above & left);
      store(corners.places[1] + kAt, upper & above & right);
      store(corners.places[2] + kAt, (lower - pixel_bytes) & below & left);
      store(corners.places[3] + kAt, lower & below & right);
    });
  }

  // Gives each point its entry of `reference` or `scale`, unless the last query had the same.
  ONNXSHIFT_INLINE void spread(int which, const PointOperand& operand, int64_t image, int64_t query,
                               int64_t next) {
    const T* from = static_cast<const T*>(operand.data) + 2 * (image * operand.image + query * operand.query);
    if (from == operands_[which].source) return;
    operands_[which].source = from;
    prefetch<kSecondLevel>(uintptr_t(from + 2 * (next - query) * operand.query));
    V* to = operands_[which].values;
    const int64_t count = 2 * operand.pairs, vectors = vectors_;
    const PointFacts<Real>* all = facts_;
    if constexpr (sizeof(Real) == 4) {
      if (count <= 2 * L) {
        const V low = load_up_to(from, count), high = count > L ? load_up_to(from + L, count - L) : V{};
        for (int64_t n = 0; n < vectors; ++n) {
          const Ints entry = load(all[n].entry[which]);
          to[2 * n] = permute(low, high, entry), to[2 * n + 1] = permute(low, high, entry + 1);
        }
        return;
      }
    }
    for (int64_t n = 0; n < 2 * vectors; ++n) {
      Real lanes[L];
      for (int lane = 0; lane < L; ++lane) lanes[lane] = widen(from[all[n / 2].entry[which][lane] + n % 2]);
      to[n] = load(lanes);
    }
  }

  // The softmax of each head, but for the division. Short loops let the processor overlap the heads.
  ONNXSHIFT_INLINE void exponentiate(const T* logits, Real* factors) {
    constexpr Real kNothing = -std::numeric_limits<Real>::infinity(), kLeast = sizeof(Real) == 4 ? -87 : -708;
    const int points = problem_.points, heads = problem_.heads, whole = (points - 1) / L * L;
    V lane{};
    unroll<L>([&](auto i) ONNXSHIFT_LAMBDA { lane[int(i)] = i; });
    const V rest = splat(Real(points - whole));
    Real* shares = shares_;
    for (int head = 0; head < heads; ++head, logits += points, shares += points) {
      const auto larger = [](V a, V b) ONNXSHIFT_LAMBDA { return a > b ? a : b; };
      const V last = load_up_to(logits + whole, points - whole);
      V most = lane < rest ? last : splat(kNothing);
      for (int k = 0; k < whole; k += L) most = larger(most, load(logits + k));
      most = across_lanes<Real>(most, points, larger);
      for (int k = 0; k < whole; k += L) store(shares + k, load(logits + k) - most);
      store(shares + whole, last - most);  // The next head overwrites the spare lanes.
    }
    for (Real *at = shares_, *end = shares; at < end; at += L) {
      store(at, load(at) < kLeast ? V{} : exponential<Real>(load(at)));
    }
    shares = shares_;
    for (int head = 0; head < heads; ++head, shares += points) {
      V sum = lane < rest ? load(shares + whole) : V{};
      for (int k = 0; k < whole; k += L) sum += load(shares + k);
      factors[head] = 1 / across_lanes<Real>(sum, points, [](V a, V b) ONNXSHIFT_LAMBDA { return a + b; })[0];
    }
  }

  struct Spread {
    V* values;  // x, then y, for each vector of points
    const T* source = nullptr;
  };

  const AttentionProblem& problem_;
  const PointFacts<Real>* facts_;
  uintptr_t zeros_;
  int64_t count_, vectors_;
  Real* shares_;
  Spread operands_[2];
};

ONNXSHIFT_TARGET_END
