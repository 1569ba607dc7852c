// A head's channels are contiguous, so each corner is read in place, as vectors along the channels.
#include "deform_attention/cpu.h"

#include "deform_attention/locator.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

// Cuts an image's queries into tasks. The order changes no result, only what is still in cache.
//
// An encoder has a query for each pixel, which samples near itself on every level. Its tasks are
// rectangles of the image, with the queries of all levels. Other queries count as one long row.
class Tiling {
 public:
  explicit Tiling(const AttentionProblem& problem) {
    int64_t pixels = 0;
    for (const Level* level = problem.levels; level < problem.levels + problem.level_count; ++level) {
      const Map& map = maps_.emplace_back(Map{pixels, level->size[0], level->size[1]});
      pixels += map.width * map.height;
      columns_ = std::max(columns_, ceil_div(map.width, kSide));
      rows_ = std::max(rows_, ceil_div(map.height, kSide));
    }
    const double cycles = 8.0 * problem.heads * problem.points * ceil_div(problem.width, kLanes<float>);
    const int64_t wanted = ceil_div(tasks_for(cycles * problem.queries * problem.batch), problem.batch);
    if (pixels == problem.queries && tiles() >= wanted) return;
    maps_ = {{0, problem.queries, 1}};
    columns_ = std::clamp(wanted, ceil_div(problem.queries, kSide * kSide), problem.queries);
    rows_ = 1;
  }

  int64_t tiles() const { return rows_ * columns_; }

  std::vector<int64_t> queries(int64_t tile) const {
    const int64_t row = tile / columns_, column = tile % columns_;
    std::vector<int64_t> list;
    list.reserve(2 * kSide * kSide);
    for (const Map& map : maps_) {
      const int64_t left = map.width * column / columns_, right = map.width * (column + 1) / columns_;
      for (int64_t y = map.height * row / rows_, end = map.height * (row + 1) / rows_; y < end; ++y) {
        for (int64_t x = left; x < right; ++x) list.push_back(map.first + y * map.width + x);
      }
    }
    return list;
  }

 private:
  static constexpr int64_t kSide = 16;
  struct Map {
    int64_t first, width, height;
  };
  std::vector<Map> maps_;
  int64_t columns_ = 1, rows_ = 1;
};

// One query, located.
template <class T>
struct Query {
  const Corners<RealOf<T>>* corners;
  const RealOf<T>* factors;
  T *y, *next_y;  // the next query's output is fetched meanwhile
  const T* zeros;
  int heads, points, width;
};

// Sums `Count` vectors of each head's channels, from `channel` on. The last vector is moved back to end with
// the head, unless the head is `Narrow`er than one.
template <int Count, bool Narrow, class T>
void blend(const Query<T>& query, int channel) {
  using Real = RealOf<T>;
  constexpr int L = kLanes<Real>, kSums = Count > 2 ? 2 : 4;
  const int width = query.width, last = Narrow ? 0 : std::min(channel + (Count - 1) * L, width - L);
  const auto start = [&](int v) ONNXSHIFT_LAMBDA { return v == Count - 1 ? last : channel + v * L; };
  const uintptr_t zeros = uintptr_t(query.zeros);
  const Corners<Real>* corners = query.corners;
  T* y = query.y;
  const int64_t to_next_y = query.next_y - y;
  for (int head = 0, lane = 0; head < query.heads; ++head, y += width) {
    unroll<Count>([&](auto v)
                      ONNXSHIFT_LAMBDA { prefetch<kSecondLevel>(uintptr_t(y + to_next_y + start(v))); });
    Vec<Real> sums[kSums][Count] = {};
    for (int left = query.points; left > 0;) {
      const int end = std::min(lane + left, L);
      left -= end - lane;
      for (int64_t i = lane; i < end; ++i) {
        unroll<4>([&](auto c) ONNXSHIFT_LAMBDA {
          const Real weight = corners->weights[c][i];
          unroll<Count>([&](auto v) ONNXSHIFT_LAMBDA {
            const T* from = reinterpret_cast<const T*>(zeros + start(v) * sizeof(T) + corners->places[c][i]);
            sums[c % kSums][v] += weight * (Narrow ? load_first(from, width) : load(from));
          });
        });
      }
      corners += end / L, lane = end % L;
    }
    const Real factor = query.factors[head];
    unroll<Count>([&](auto v) ONNXSHIFT_LAMBDA {
      Vec<Real> sum = sums[0][v] + sums[1][v];
      if constexpr (kSums == 4) sum += sums[2][v] + sums[3][v];
      Narrow ? store_first(y, sum * factor, width) : store(y + start(v), sum * factor);
    });
  }
}

template <class T>
void blend_all(const Query<T>& query) {
  constexpr int L = kLanes<RealOf<T>>;
  if (query.width < L) return blend<1, true>(query, 0);
  for (int channel = 0; channel < query.width; channel += 4 * L) {
    with_constant<1, 2, 3, 4>(ceil_div(query.width - channel, L),
                              [&](auto count) ONNXSHIFT_LAMBDA { blend<count, false>(query, channel); });
  }
}

template <class T>
void attend(const AttentionProblem& problem, T* y, Runtime& runtime) {
  using Real = RealOf<T>;
  Scratch shared(runtime);
  const PointFacts<Real>* facts = describe_points<Real>(problem, shared);
  T* zeros = shared.take<T>(problem.width);
  std::fill_n(zeros, problem.width, T{});
  const Tiling tiling(problem);
  parallel_for(runtime, problem.batch * tiling.tiles(), [&](int64_t task, Scratch& scratch) {
    const int64_t image = task / tiling.tiles(), channels = int64_t{problem.heads} * problem.width;
    Locator<T> locator(problem, facts, zeros, scratch);
    Corners<Real>* corners = scratch.take<Corners<Real>>(locator.vectors());
    Real* factors = scratch.take<Real>(problem.heads);
    std::fill_n(factors, problem.heads, Real(1));
    const std::vector<int64_t> queries = tiling.queries(task % tiling.tiles());
    T* rows = y + image * problem.queries * channels;
    for (size_t n = 0; n < queries.size(); ++n) {
      const int64_t query = queries[n], next = queries[std::min(n + 1, queries.size() - 1)];
      locator.locate(image, query, next, corners, factors);
      blend_all(Query<T>{corners, factors, rows + query * channels, rows + next * channels, zeros,
                         problem.heads, problem.points, problem.width});
    }
  });
}

}  // namespace

void AttentionKernel::run(const Inputs& inputs, Runtime& runtime) {
  const AttentionProblem problem = attributes_.problem(inputs);
  void* y = runtime.allocate_output(attributes_.output_shape(inputs));
  if (problem.batch == 0 || problem.queries == 0) return;
  with_stored_type(problem.dtype,
                   [&](auto stored) { attend(problem, static_cast<decltype(stored)*>(y), runtime); });
}

ONNXSHIFT_TARGET_END
