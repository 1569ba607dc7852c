#include "conv/winograd.h"

#include <algorithm>
#include <atomic>

#include "simd/gemm.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>, kStrip = kStripWidth<float>;
constexpr int kOut = 4, kIn = 6, kPoints = kIn * kIn;

// The polynomials are evaluated at 0, +-a, +-b and infinity. These lose far fewer bits than the usual 1
// and 2.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

ONNXSHIFT_INLINE void transform_filter(const V (&g)[3], V (&to)[kIn]) {
  constexpr float kNormA = 1 / (2 * kA2 * (kA2 - kB2)), kNormB = 1 / (2 * kB2 * (kB2 - kA2));
  const V even_a = g[0] + kA2 * g[2], even_b = g[0] + kB2 * g[2];
  to[0] = g[0] * (1 / (kA2 * kB2));
  to[1] = (even_a + kA * g[1]) * kNormA;
  to[2] = (even_a - kA * g[1]) * kNormA;
  to[3] = (even_b + kB * g[1]) * kNormB;
  to[4] = (even_b - kB * g[1]) * kNormB;
  to[5] = g[2];
}

ONNXSHIFT_INLINE void transform_input(const V (&d)[kIn], V (&to)[kIn]) {
  const V even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
  const V even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
  to[0] = d[4] - (kA2 + kB2) * d[2] + kA2 * kB2 * d[0];
  to[1] = even_a + kA * odd_a;
  to[2] = even_a - kA * odd_a;
  to[3] = even_b + kB * odd_b;
  to[4] = even_b - kB * odd_b;
  to[5] = d[5] - (kA2 + kB2) * d[3] + kA2 * kB2 * d[1];
}

ONNXSHIFT_INLINE void transform_output(const V (&m)[kIn], V (&to)[kOut]) {
  const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  to[0] = m[0] + even_a + even_b;
  to[1] = kA * odd_a + kB * odd_b;
  to[2] = kA2 * even_a + kB2 * even_b;
  to[3] = m[5] + kA2 * kA * odd_a + kB2 * kB * odd_b;
}

// Applies a transform of `From` values into `To` down the columns of a square, and then along its rows.
template <int From, int To, void (*Transform)(const V (&)[From], V (&)[To]), class Read, class Write>
ONNXSHIFT_INLINE void transform_square(Read&& read, Write&& write) {
  V half[To][From];
  unroll<From>([&](auto j) ONNXSHIFT_LAMBDA {
    V column[From], result[To];
    unroll<From>([&](auto i) ONNXSHIFT_LAMBDA { column[i] = read(i, j); });
    Transform(column, result);
    unroll<To>([&](auto i) ONNXSHIFT_LAMBDA { half[i][j] = result[i]; });
  });
  unroll<To>([&](auto i) ONNXSHIFT_LAMBDA {
    V result[To];
    Transform(half[i], result);
    unroll<To>([&](auto j) ONNXSHIFT_LAMBDA { write(i, j, result[j]); });
  });
}

int64_t tiles_in_image(const DeformProblem& problem) {
  return ceil_div(problem.axes[1].output, kOut) * ceil_div(problem.axes[2].output, kOut);
}

// Whether the transformed weights are too large to stay in cache.
bool has_large_weights(const DeformProblem& problem) {
  return problem.channels * problem.filters > 128 * 128;
}

int64_t strip_width(const DeformProblem& problem, int64_t strip) {
  return std::min<int64_t>(kStrip, round_up(problem.filters, L) - strip * kStrip);
}

// Output tiles, numbered across the whole batch, are cut into blocks whose transforms fit in cache.
class Tiling {
 public:
  Tiling(const DeformProblem& problem, const float* weights, const float* bias, const float* addend, float* y)
      : problem_(problem),
        weights_(weights),
        bias_(bias),
        addend_(addend),
        y_(y),
        channels_(round_up(problem.channels, L)),
        across_(ceil_div(problem.axes[2].output, kOut)),
        per_image_(tiles_in_image(problem)),
        total_(problem.batch * per_image_) {
    // A larger block reads the weights less often, which matters once they outgrow the cache.
    const int64_t share = total_ * ceil_div(problem.filters, kStrip) / wanted_tasks();
    const int64_t most = std::clamp<int64_t>(share, 18, has_large_weights(problem) ? 56 : 30);
    blocks = ceil_div(total_, most);
    if (blocks > 1) blocks = round_up(blocks, 2);
    block_tiles_ = ceil_div(total_, blocks);
    blocks = ceil_div(total_, block_tiles_);
  }

  int64_t blocks;
  // The pitches of a block's [point][tile][channel] and [point][tile][filter], which avoid powers of two.
  int64_t input_pitch() const { return block_tiles_ * channels_ + L; }
  int64_t sum_pitch() const { return block_tiles_ * kStrip + L; }

  void transform_inputs(int64_t block, int64_t first_channel, int64_t end_channel, float* to) const {
    const DeformAxis &down = problem_.axes[1], &along = problem_.axes[2];
    const Layout& layout = problem_.x_layout;
    const int64_t pixel = layout.block, row = along.size * pixel, pitch = input_pitch();
    for (int64_t channel = first_channel; channel < end_channel; channel += L) {
      const float* plane = static_cast<const float*>(problem_.x) + layout.at(0, channel, 0);
      for_each_tile(block, [&](int64_t index, int64_t image, int64_t y, int64_t x) ONNXSHIFT_LAMBDA {
        const int64_t top = y - down.pad, left = x - along.pad;
        const int64_t corner = image * layout.channels * layout.pixels + top * row + left * pixel;
        float* const target = to + index * channels_ + channel;
        const bool inside = top >= 0 && left >= 0 && top + kIn <= down.size && left + kIn <= along.size;
        with_constant<1, 0>(inside, [&](auto whole) ONNXSHIFT_LAMBDA {
          transform_square<kIn, kIn, transform_input>(
              [&](int i, int j) ONNXSHIFT_LAMBDA {
                const bool real = whole || (uint64_t(top + i) < uint64_t(down.size) &&
                                            uint64_t(left + j) < uint64_t(along.size));
                return real ? load(plane + (corner + i * row + j * pixel)) : V{};
              },
              [&](int i, int j, V value) ONNXSHIFT_LAMBDA { store(target + (i * kIn + j) * pitch, value); });
        });
      });
    }
  }

  // Returns whether every output was finite.
  bool finish_strip(int64_t block, int64_t strip, const float* inputs, float* sums) const {
    alignas(kVectorBytes) static constexpr float kZeros[kStrip] = {};
    const int64_t width = strip_width(problem_, strip), depth = problem_.channels, pitch = sum_pitch();
    const float* weights = weights_ + strip * kStrip * kPoints * depth;
    Lookahead lookahead;
    for (int point = 0; point < kPoints; ++point) {
      const int64_t bytes = depth * width * sizeof(float);
      lookahead.clear();
      if (has_large_weights(problem_)) lookahead.add(weights, (point + 1) * bytes, bytes);
      multiply<float>(
          {int(tiles_in(block)), int(width / L), int(depth), inputs + point * input_pitch(), channels_, 1,
           weights + point * depth * width, width, kZeros, 0, sums + point * pitch, width},
          lookahead);
    }

    const Layout& layout = problem_.y_layout;
    const int64_t height = problem_.axes[1].output, length = problem_.axes[2].output;
    const int64_t pixel = layout.block, row = length * pixel;
    const Activation activation = problem_.activation;
    const float* const addend = addend_;
    float* const output = y_;
    V poison{};  // stays zero while all is finite
    for (int64_t lane = 0; lane < width; lane += L) {
      const V bias = load(bias_ + strip * kStrip + lane);
      const int64_t plane = layout.at(0, strip * kStrip + lane, 0);
      for_each_tile(block, [&](int64_t index, int64_t image, int64_t y, int64_t x) ONNXSHIFT_LAMBDA {
        const int64_t corner = plane + image * layout.channels * layout.pixels + y * row + x * pixel;
        const float* const source = sums + index * width + lane;
        V total{};
        transform_square<kIn, kOut, transform_output>(
            [&](int i, int j) ONNXSHIFT_LAMBDA { return load(source + (i * kIn + j) * pitch); },
            [&](int i, int j, V value) ONNXSHIFT_LAMBDA {
              if (y + i >= height || x + j >= length) return;
              const int64_t at = corner + i * row + j * pixel;
              total += value;
              value += bias;
              store(output + at, activate(addend ? value + load(addend + at) : value, activation));
            });
        poison += total * 0;
      });
    }
    bool finite = true;
    for (int lane = 0; lane < L; ++lane) finite &= poison[lane] == 0;
    return finite;
  }

 private:
  int64_t tiles_in(int64_t block) const { return std::min(block_tiles_, total_ - block * block_tiles_); }

  // Calls visit(index in the block, image, first row, first column).
  template <class Visit>
  ONNXSHIFT_INLINE void for_each_tile(int64_t block, Visit&& visit) const {
    const int64_t first = block * block_tiles_, count = tiles_in(block);
    int64_t image = first / per_image_, y = first % per_image_ / across_ * kOut, x = first % across_ * kOut;
    for (int64_t index = 0; index < count; ++index) {
      visit(index, image, y, x);
      if ((x += kOut) < problem_.axes[2].output) continue;
      x = 0;
      if ((y += kOut) >= problem_.axes[1].output) y = 0, ++image;
    }
  }

  const DeformProblem& problem_;
  const float *weights_, *bias_, *addend_;
  float* y_;
  const int64_t channels_, across_, per_image_, total_;
  int64_t block_tiles_;
};

}  // namespace

bool Winograd::pays(const DeformProblem& problem) {
  const int64_t tiles = tiles_in_image(problem);
  const bool fewer_multiplies = 3 * tiles * kPoints < 2 * problem.y_layout.pixels * 9;
  // Its weights are four times the size, and with few pixels reading or making them is all of the time.
  const int64_t fewest_pixels = !problem.constant_weights ? 2048 : has_large_weights(problem) ? 160 : 64;
  const bool reuses_weights = problem.batch * problem.y_layout.pixels >= fewest_pixels;
  return problem.dtype == DType::kFloat32 && problem.channels >= 8 && fewer_multiplies && reuses_weights;
}

Winograd::Winograd(const DeformProblem& problem, Runtime& runtime)
    : weights_(checked_product({round_up(problem.filters, L), problem.channels, kPoints})) {
  const int64_t depth = problem.channels;
  parallel_for(runtime, ceil_div(problem.filters, L), [&](int64_t vector, Scratch& scratch) {
    const int64_t filter = vector * L, strip = filter / kStrip, width = strip_width(problem, strip);
    float* taps = scratch.take<float>(depth * 9 * L);  // [channel][tap][filter]
    std::fill_n(taps, depth * 9 * L, 0.0f);
    read_tile<float>(problem.weights, DType::kFloat32, {problem.filters, depth * 9, 1},
                     {0, filter, std::min<int64_t>(L, problem.filters - filter), 0, depth * 9},
                     {taps, L, Order::kPixelMajor});
    float* target = weights_.data() + strip * kStrip * kPoints * depth + filter % kStrip;
    for (int64_t channel = 0; channel < depth; ++channel) {
      transform_square<3, kIn, transform_filter>(
          [&](int i, int j) ONNXSHIFT_LAMBDA { return load(taps + (channel * 9 + i * 3 + j) * L); },
          [&](int i, int j, V value)
              ONNXSHIFT_LAMBDA { store(target + ((i * kIn + j) * depth + channel) * width, value); });
    }
  });
}

bool Winograd::run(const DeformProblem& problem, const float* addend, float* y, Runtime& runtime) const {
  Scratch shared(runtime);
  const int64_t filters = round_up(problem.filters, L), strips = ceil_div(filters, kStrip);
  float* bias = shared.take<float>(filters);
  std::fill_n(bias, filters, 0.0f);
  if (problem.bias) read_values(problem.bias, DType::kFloat32, 0, problem.filters, bias);
  const Tiling tiling(problem, weights_.data(), bias, addend, y);
  const int64_t block_size = kPoints * tiling.input_pitch();
  std::atomic<bool> finite{true};

  if (tiling.blocks >= wanted_tasks() || strips == 1) {
    parallel_for(runtime, tiling.blocks, [&](int64_t block, Scratch& scratch) {
      float *inputs = scratch.take<float>(block_size),
            *sums = scratch.take<float>(kPoints * tiling.sum_pitch());
      tiling.transform_inputs(block, 0, problem.channels, inputs);
      for (int64_t strip = 0; strip < strips; ++strip) {
        if (!tiling.finish_strip(block, strip, inputs, sums)) finite = false;
      }
    });
    return finite;
  }

  // Too few blocks to go round the threads: transform them all first, and then cut by filters too.
  constexpr int64_t kChannels = 64;
  float* inputs = shared.take<float>(tiling.blocks * block_size);
  const int64_t parts = ceil_div(problem.channels, kChannels);
  parallel_for(runtime, tiling.blocks * parts, [&](int64_t task, Scratch&) {
    const int64_t block = task / parts, channel = task % parts * kChannels;
    tiling.transform_inputs(block, channel, std::min(channel + kChannels, problem.channels),
                            inputs + block * block_size);
  });
  parallel_for(runtime, tiling.blocks * strips, [&](int64_t task, Scratch& scratch) {
    const int64_t block = task / strips;
    float* sums = scratch.take<float>(kPoints * tiling.sum_pitch());
    if (!tiling.finish_strip(block, task % strips, inputs + block * block_size, sums)) finite = false;
  });
  return finite;
}

ONNXSHIFT_TARGET_END
