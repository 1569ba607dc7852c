#include "blur_pool/strip_plan.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<float>, kFewestOutputs = L == 16 ? 6 : 4;

class Planner {
 public:
  Planner(const BlurAxis& axis, Border border, StripKind kind)
      : axis_(axis),
        border_(border),
        paired_(kind == StripKind::kPaired),
        sorted_(is_sorted(kind)),
        room_(paired_ || kind == StripKind::kDense ? L : 2 * L) {}

  // Takes as many outputs from `first` on as fit.
  int take(int first) {
    const int most = std::min(paired_ ? L / 2 : L, axis_.blur.output - first);
    first_ = first, count_ = 0, low_ = axis_.max.size, high_ = -1, origin_ = 0;
    for (bool has_zero = false; count_ < most; ++count_) {
      int low = low_, high = high_;
      for (int tap = 0; tap < axis_.blur.kernel; ++tap) {
        const int column = columns_[tap][count_] = source_of(axis_.blur, border_, first + count_, tap);
        has_zero |= column < 0;
        if (column < 0) continue;
        low = std::min(low, std::max(column - axis_.max.pad, 0));
        high = std::max(high, std::min(column - axis_.max.pad + axis_.max.kernel, axis_.max.size) - 1);
      }
      // The first tap's columns are to be the even ones. A zero is read from a lane that is not loaded.
      const int origin = low - (sorted_ && axis_.blur.stride == 2 && (low + axis_.blur.pad) % 2);
      if (high - origin >= room_ || high - low >= room_ - has_zero) break;
      low_ = low, high_ = high, origin_ = origin;
    }
    if (high_ < 0) low_ = origin_ = 0;
    return count_;
  }

  int origin() const { return origin_; }

  // Whether no window of these outputs meets a border.
  bool is_inside(int first, int count) const {
    const int begin = first * axis_.blur.stride - axis_.blur.pad - axis_.max.pad;
    return begin >= 0 && first + count <= axis_.blur.output &&
           begin + positions_read(axis_.blur, count) + axis_.max.kernel - 1 <= axis_.max.size;
  }

  void describe(StripLanes& lanes) const {
    lanes.outputs = count_;
    lanes.reads_zero = lanes.mixed = false;
    const int begin = low_ - origin_, end = high_ + 1 - origin_;
    lanes.loads[0] = {begin, std::min(end, L)};
    lanes.loads[1] = paired_ ? lanes.loads[0] : LaneRun(0, std::max(end - L, 0));
    lanes.stores[0] = {0, count_};
    if (paired_) lanes.stores[1] = {L / 2, L / 2 + count_};

    for (int tap = 0; tap < axis_.blur.kernel; ++tap) {
      const int last = room_ - 1, same_parity = last - (sorted_ && tap % 2 == 0);
      const int zero = same_parity >= end ? same_parity : begin ? 0 : last;
      int* const index = reinterpret_cast<int*>(&lanes.taps[tap]);
      for (int lane = 0; lane < L; ++lane) {
        const int column = columns_[tap][output_in(lane)];
        index[lane] = place(column < 0 ? zero : column - origin_) + (paired_ && lane >= L / 2 ? L : 0);
        lanes.reads_zero |= column < 0;
        lanes.mixed |= index[lane] / L != tap % 2;
      }
    }
    for (int j = 0; j < axis_.max.kernel - 1; ++j) {
      const int tap = j + (j >= axis_.max.pad), distance = tap - axis_.max.pad;
      int* const index = reinterpret_cast<int*>(lanes.neighbours[j]);
      for (int at = 0; at < 2 * L; ++at) {
        // Any column of a window may stand in for its padding, and the opposite one has the same parity.
        const auto is_loaded = [&](int other) { return other >= begin && other < end; };
        const bool has_opposite = axis_.max.kernel == 3 && axis_.max.pad == 1 && is_loaded(at - distance);
        const int clamped = source_of(axis_.max, Border::kEdge, origin_ + at, tap) - origin_;
        const int other = clamped != at + distance && has_opposite ? at - distance : clamped;
        const bool is_read = is_loaded(at) && origin_ + at < axis_.max.output;
        index[place(at)] = place(is_read ? other & (2 * L - 1) : at);
        lanes.mixed |= is_read ? (other + at) % 2 == 0 : !is_loaded(at) && lanes.reads_zero;
      }
    }
  }

 private:
  // The lane of the two vectors that holds a column.
  int place(int at) const { return sorted_ ? at % 2 * L + at / 4 % 2 * 4 + at / L * 2 + at / 2 % 2 : at; }

  int output_in(int lane) const {
    if (lane >= L / 2 && (paired_ || kSortsColumns)) lane += paired_ ? -L / 2 : count_ - L;
    return std::clamp(lane, 0, count_ - 1);
  }

  const BlurAxis& axis_;
  const Border border_;
  const bool paired_, sorted_;
  const int room_;
  int first_ = 0, count_ = 0;
  int low_ = 0, high_ = 0, origin_ = 0;  // the columns that are read, and the one under the first lane
  int columns_[kMostStripTaps][L];
};

}  // namespace

Strips plan_strips(const BlurAxis& axis, Border border, StripKind kind, Scratch& scratch) {
  const int outputs = axis.blur.output, most = ceil_div(outputs, kFewestOutputs);
  if (kSortsColumns && outputs < kFewestOutputs) return {};
  StripLanes* lanes = scratch.take<StripLanes>(most);
  Strip *const begin = scratch.take<Strip>(most), *strip = begin;
  Planner planner(axis, border, kind);
  bool follows_inside = false;
  for (int first = 0; first < outputs; first += strip++->lanes->outputs) {
    if (follows_inside && planner.is_inside(first, strip[-1].lanes->outputs)) {
      *strip = {strip[-1].lanes, strip[-1].column + (first - strip[-1].output) * axis.blur.stride, first};
      continue;
    }
    if (kSortsColumns) first = std::min(first, outputs - kFewestOutputs);  // to fill half a vector
    const int count = planner.take(first);
    if (count < std::min(kFewestOutputs, outputs - first)) return {};
    planner.describe(*lanes);
    *strip = {lanes++, planner.origin(), first};
    follows_inside = planner.is_inside(first, count);
  }
  return {begin, strip};
}

ONNXSHIFT_TARGET_END
