// A team of neighbouring threads takes one head of one query, with a pack of channels each, so it reads a
// corner as consecutive bytes. Each member locates other points, and passes them round by shuffles.
#include <cmath>

#include "deform_attention/gpu.h"
#include "gpu/index.cuh"
#include "gpu/pack.cuh"

namespace onnxshift::gpu {
namespace {

struct Attention {
  AttentionProblem problem;
  void* y;
  int64_t items;
  // An item's digits, last first; the rest is its image. A head that is wider than a team has several chunks.
  Divisor<int64_t> team, chunks, heads, queries;
};

// The part of a head's work that does not depend on the channel.
template <class T>
struct Head {
  const AttentionProblem& problem;
  int64_t image, query, head, first;  // `first` is its first point in `weights`

  ONNXSHIFT_DEVICE Real<T> weight(int point) const {
    return Real<T>(static_cast<const T*>(problem.weights)[first + point]);
  }

  ONNXSHIFT_DEVICE Real<T> entry(const PointOperand& operand, int level, int point, int axis,
                                 Real<T> absent) const {
    if (!operand.data) return absent;
    const int64_t pair = image * operand.image + query * operand.query + head * operand.head +
                         level * operand.level + point * operand.point;
    return Real<T>(static_cast<const T*>(operand.data)[2 * pair + axis]);
  }

  // In pixels. A position that is outside, or NaN, becomes one that has neither neighbour.
  ONNXSHIFT_DEVICE Real<T> position(int level, int point, int axis) const {
    const int size = problem.levels[level].size[axis];
    const Real<T> given = Real<T>(static_cast<const T*>(problem.locations)[2 * (first + point) + axis]);
    const Real<T> location =
        given * entry(problem.scale, level, point, axis, 1) + entry(problem.reference, level, point, axis, 0);
    const Real<T> at = location * problem.gain(size) + problem.shift(size);
    return at > -1 && at < size ? at : -2;
  }
};

// Every member gets the combination of the team's values.
template <class Value, class Combine>
ONNXSHIFT_DEVICE Value across_team(Value value, int member, int team, Combine combine) {
  for (int distance = team / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_sync(~0u, value, member ^ distance, team));
  }
  return value;
}

template <class T, int N>
ONNXSHIFT_KERNEL(kThreads, sizeof(T) < 8 ? 3 : 2)
attend(const __grid_constant__ Attention p) {
  using R = Real<T>;
  const AttentionProblem& problem = p.problem;
  // The whole warp takes part in a shuffle, so a spare team repeats the last one's work.
  const int team = int(p.team.value), points = problem.points;
  int64_t number = item_index();
  const bool spare = number >= p.items;
  if (spare) number = p.items - team + threadIdx.x % team;
  const int member = int(p.team.peel(number)), channel = (int(p.chunks.peel(number)) * team + member) * N;
  const int64_t row = number, head = p.heads.peel(number), query = p.queries.peel(number);
  const Head<T> own{problem, number, query, head, row * points};
  const bool reads = !spare && channel < problem.width;
  const int64_t step = int64_t{problem.heads} * problem.width;
  const T* value = static_cast<const T*>(problem.value) + number * problem.pixels * step +
                   head * problem.width + (reads ? channel : 0);

  R most = -INFINITY, total = 0, sums[N] = {};
  if (problem.softmax) {
    const auto larger = [](R a, R b) { return a > b ? a : b; };
    for (int point = member; point < points; point += team) most = larger(most, own.weight(point));
    most = across_team(most, member, team, larger);
  }
  for (int first = 0, own_level = 0, level = 0; first < points; first += team) {
    R own_x = 0, own_y = 0, own_share = 0;
    if (const int point = first + member; point < points) {
      while (point >= problem.levels[own_level].end) ++own_level;
      own_x = own.position(own_level, point, 0), own_y = own.position(own_level, point, 1);
      own_share = problem.softmax ? std::exp(own.weight(point) - most) : own.weight(point);
      total += own_share;
    }
    for (int source = 0; source < min(team, points - first); ++source) {
      level += first + source == problem.levels[level].end;
      const Level& map = problem.levels[level];
      const R x = __shfl_sync(~0u, own_x, source, team), y = __shfl_sync(~0u, own_y, source, team);
      const R share = __shfl_sync(~0u, own_share, source, team), left = std::floor(x), top = std::floor(y);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int column = int(left) + corner % 2, line = int(top) + corner / 2;
        Pack<T, N> pixel{};
        if (reads && unsigned(column) < unsigned(map.size[0]) && unsigned(line) < unsigned(map.size[1])) {
          pixel =
              *reinterpret_cast<const Pack<T, N>*>(value + (map.start + line * map.size[0] + column) * step);
        }
        const R weight =
            share * (corner / 2 ? y - top : 1 - (y - top)) * (corner % 2 ? x - left : 1 - (x - left));
#pragma unroll
        for (int c = 0; c < N; ++c) sums[c] += weight * pixel[c];
      }
    }
  }
  if (problem.softmax) {
    const R factor = 1 / across_team(total, member, team, [](R a, R b) { return a + b; });
#pragma unroll
    for (int c = 0; c < N; ++c) sums[c] *= factor;
  }
  if (reads)
    *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(p.y) + row * problem.width + channel) =
        Pack<T, N>::of(sums);
}

}  // namespace

void AttentionKernel::run(const Inputs& inputs, Runtime& runtime) {
  const AttentionProblem problem = attributes_.problem(inputs);
  void* y = runtime.allocate_output(attributes_.output_shape(inputs));
  if (problem.batch == 0 || problem.queries == 0) return;
  with_device_type(problem.dtype, [&](auto stored) {
    using T = decltype(stored);
    // The team's size orders the softmax's sum, so it does not depend on where the tensors lie.
    const bool in_packs = problem.width % kLanes<T> == 0;
    const int packs = in_packs ? problem.width / kLanes<T> : problem.width;
    int team = 1;
    while (team < packs && team < kWarp) team *= 2;
    const bool packed = in_packs && is_aligned(problem.value) && is_aligned(y);
    const int64_t chunks = ceil_div(packed ? packs : problem.width, team);
    const int64_t items = problem.batch * problem.queries * problem.heads * chunks * team;
    launch(packed ? attend<T, kLanes<T>> : attend<T, 1>, Grid::of_items(items), runtime.queue(),
           Attention{problem, y, items, team, chunks, problem.heads, problem.queries});
  });
}

}  // namespace onnxshift::gpu
