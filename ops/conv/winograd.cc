#include "conv/winograd.h"

#include <algorithm>
#include <atomic>

#include "simd/gemm.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>, kStrip = kStripWidth<float>;
constexpr int kOut = 2, kIn = 4, kPoints = kIn * kIn;

// The polynomials are evaluated at 0, 1, -1 and infinity. Every factor is a power of two, so that sums of
// small integers are exact.
ONNXSHIFT_INLINE void transform_filter(const V (&g)[kSide], V (&to)[kIn]) {
  const V even = 0.5f * g[0] + 0.5f * g[2], odd = 0.5f * g[1];
  to[0] = g[0];
  to[1] = even + odd;
  to[2] = even - odd;
  to[3] = g[2];
}

ONNXSHIFT_INLINE void transform_input(const V (&d)[kIn], V (&to)[kIn]) {
  to[0] = d[0] - d[2];
  to[1] = d[1] + d[2];
  to[2] = d[2] - d[1];
  to[3] = d[3] - d[1];
}

// Only m[0] holds d[0], and only m[3] holds d[3].
ONNXSHIFT_INLINE void transform_output(const V (&m)[kIn], V (&to)[kOut]) {
  to[0] = m[0] + (m[1] + m[2]);
  to[1] = m[3] + (m[1] - m[2]);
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

int64_t tiles_in_image(const Convolution3x3& conv) {
  return ceil_div(conv.down.output, kOut) * ceil_div(conv.along.output, kOut);
}

// In multiplies of vectors, of which a core does two in a cycle. The transforms' cost is measured.
double tile_cost(const Convolution3x3& conv) {
  constexpr double kTransform = 60;
  const int64_t channels = conv.filters.channels;
  return 1.1 * kPoints * channels * conv.vectors() + kTransform * (ceil_div(channels, L) + conv.vectors());
}

int64_t strip_width(const Filters& filters, int64_t strip) {
  return std::min<int64_t>(kStrip, round_up(filters.count, L) - strip * kStrip);
}

// Finds zeros that are there by design, as in a causal or a pruned convolution. A kernel, a channel or a
// filter that is zero in all nine taps does not count: its transform is exactly zero too.
class MaskSearch {
 public:
  explicit MaskSearch(const Filters& filters) : channel_taps_(filters.channels) {}

  // Takes a vector of filters, as [place][filter]. Several threads may call it at once.
  void add(const Filters& filters, const float* weights) {
    Vec<int> filter_taps{}, kernels{}, masked_kernels{};
    for (int64_t channel = 0; channel < filters.channels; ++channel) {
      const float* kernel = weights + filters.place(channel, 0) * L;
      Vec<int> taps{};
      for (int tap = 0; tap < kTaps; ++tap)
        taps |= (load(kernel + tap * filters.channel_block * L) != 0) & (1 << tap);
      filter_taps |= taps;
      kernels -= taps != 0;
      masked_kernels -= (taps != 0) & (taps != kAll);
      for (int lane = 0; lane < L && channel_taps_[channel] != kAll; ++lane)
        channel_taps_[channel] |= taps[lane];
    }
    for (int lane = 0; lane < L; ++lane) {
      if (is_partial(filter_taps[lane])) masked_filter_ = true;
      kernels_ += kernels[lane];
      masked_kernels_ += masked_kernels[lane];
    }
  }

  // Some tap is zero throughout a filter or a channel, or more kernels hold a zero than rounding explains.
  bool found() const {
    return masked_filter_ || 4 * masked_kernels_ > kernels_ ||
           std::any_of(channel_taps_.begin(), channel_taps_.end(), is_partial);
  }

 private:
  static constexpr int kAll = (1 << kTaps) - 1;
  static bool is_partial(int taps) { return taps != 0 && taps != kAll; }

  std::vector<std::atomic<int>> channel_taps_;  // a bit for each tap that some filter uses
  std::atomic<bool> masked_filter_{false};
  std::atomic<int64_t> kernels_{0}, masked_kernels_{0};
};

// Output tiles, numbered across the whole batch, are cut into blocks whose transforms fit in cache.
class Tiling {
 public:
  Tiling(const Convolution3x3& conv, const float* weights)
      : wanted(tasks_for(conv.batch * tiles_in_image(conv) * tile_cost(conv) / 2)),
        conv_(conv),
        weights_(weights),
        channels_(round_up(conv.filters.channels, L)),
        across_(ceil_div(conv.along.output, kOut)),
        per_image_(tiles_in_image(conv)),
        total_(conv.batch * per_image_) {
    // A larger block reads the weights less often, and a smaller one makes more tasks.
    const int64_t share = total_ * ceil_div(conv.filters.count, kStrip) / ceil_div(wanted, 2);
    blocks = ceil_div(total_, std::clamp<int64_t>(share, 18, 56));
    // Two threads get equal halves, of the blocks or else of the strips.
    const bool strips_pair_up = conv.vectors() % (2 * kStripVectors) == 0;
    if (blocks > 1 || (!strips_pair_up && total_ >= 2 * kTileRows)) blocks = round_up(blocks, 2);
    block_tiles_ = ceil_div(total_, blocks);
    blocks = ceil_div(total_, block_tiles_);
  }

  const int64_t wanted;  // tasks
  int64_t blocks;
  // The pitches of a block's [point][tile][channel] and [point][tile][filter], which avoid powers of two.
  int64_t input_pitch() const { return block_tiles_ * channels_ + L; }
  int64_t sum_pitch() const { return block_tiles_ * kStrip + L; }

  void transform_inputs(int64_t block, int64_t first_channel, int64_t end_channel, float* to) const {
    const DeformAxis &down = conv_.down, &along = conv_.along;
    const Layout& layout = conv_.x_layout;
    const int64_t pixel = layout.block, row = along.size * pixel, pitch = input_pitch();
    const float* const input = conv_.x;
    for_each_vector(
        block, layout, first_channel, end_channel,
        [&](int64_t index, int64_t channel, int64_t first, int64_t y, int64_t x) ONNXSHIFT_LAMBDA {
          const int64_t top = y - down.pad, left = x - along.pad, corner = first + top * row + left * pixel;
          float* const target = to + index * channels_ + channel;
          const bool inside = top >= 0 && left >= 0 && top + kIn <= down.size && left + kIn <= along.size;
          with_constant<1, 0>(inside, [&](auto whole) ONNXSHIFT_LAMBDA {
            transform_square<kIn, kIn, transform_input>(
                [&](int i, int j) ONNXSHIFT_LAMBDA {
                  const bool real = whole || (uint64_t(top + i) < uint64_t(down.size) &&
                                              uint64_t(left + j) < uint64_t(along.size));
                  return real ? load(input + (corner + i * row + j * pixel)) : V{};
                },
                [&](int i, int j, V value)
                    ONNXSHIFT_LAMBDA { store(target + (i * kIn + j) * pitch, value); });
          });
        });
  }

  // Returns whether every output was finite.
  bool finish_strip(int64_t block, int64_t strip, const float* inputs, float* sums) const {
    alignas(kVectorBytes) static constexpr float kZeros[kStrip] = {};
    const int64_t width = strip_width(conv_.filters, strip), depth = conv_.filters.channels,
                  pitch = sum_pitch();
    const float* weights = weights_ + strip * kStrip * kPoints * depth;
    Lookahead lookahead;
    for (int point = 0; point < kPoints; ++point) {
      const int64_t bytes = depth * width * sizeof(float);
      lookahead.clear();
      lookahead.add(weights, (point + 1) * bytes, bytes);
      // The last points fetch the lines of the addend and the output, a vector of filters each.
      const float* const tensor = point % 2 ? conv_.y : conv_.addend;
      if (const int64_t lane = (kPoints - 1 - point) / 2 * L; tensor && lane < width)
        queue_outputs(tensor, block, strip * kStrip + lane, lookahead);
      multiply<float>(
          {int(tiles_in(block)), int(width / L), int(depth), inputs + point * input_pitch(), channels_, 1,
           weights + point * depth * width, width, kZeros, 0, sums + point * pitch, width},
          lookahead);
    }

    const Layout& layout = conv_.y_layout;
    const int64_t height = conv_.down.output, length = conv_.along.output;
    const int64_t pixel = layout.block, row = length * pixel;
    const Activation activation = conv_.activation;
    const float* const addend = conv_.addend;
    float* const output = conv_.y;
    V poison{};  // stays zero while all is finite
    const float* const biases = conv_.bias;
    for_each_vector(block, layout, strip * kStrip, strip * kStrip + width,
                    [&](int64_t index, int64_t filter, int64_t first, int64_t y, int64_t x) ONNXSHIFT_LAMBDA {
                      const V bias = load(biases + filter);
                      const int64_t corner = first + y * row + x * pixel;
                      const float* const source = sums + index * width + (filter - strip * kStrip);
                      V total{};
                      transform_square<kIn, kOut, transform_output>(
                          [&](int i, int j) ONNXSHIFT_LAMBDA { return load(source + (i * kIn + j) * pitch); },
                          [&](int i, int j, V value) ONNXSHIFT_LAMBDA {
                            if (y + i >= height || x + j >= length) return;
                            const int64_t at = corner + i * row + j * pixel;
                            total += value;
                            value += bias;
                            store(output + at,
                                  activate(addend ? value + load(addend + at) : value, activation));
                          });
                      poison += total * 0;
                    });
    bool finite = true;
    for (int lane = 0; lane < L; ++lane) finite &= poison[lane] == 0;
    return finite;
  }

 private:
  int64_t tiles_in(int64_t block) const { return std::min(block_tiles_, total_ - block * block_tiles_); }

  void queue_outputs(const float* tensor, int64_t block, int64_t filter, Lookahead& lookahead) const {
    const Layout& layout = conv_.y_layout;
    if (layout.block > kStrip) return queue_pixels(tensor, block, filter, lookahead);
    if (filter % layout.block) return;  // it shares its lines with the vector before
    const int64_t length = conv_.along.output, bytes = layout.block * sizeof(float);
    const auto corner = [&](int64_t tile) {
      return tile % per_image_ / across_ * kOut * length + tile % across_ * kOut;
    };
    for (int64_t tile = block * block_tiles_, end = tile + tiles_in(block), count; tile < end;
         tile += count) {
      const int64_t first = layout.at(tile / per_image_, filter, corner(tile)) * sizeof(float);
      if (const int64_t rows = std::min(end - tile, per_image_ - tile % per_image_) / across_;
          rows && tile % across_ == 0) {
        count = rows * across_;
        lookahead.add(tensor, first, rows * kOut * length * bytes);
        continue;
      }
      count = std::min(end - tile, across_ - tile % across_);
      for (int row = 0; row < kOut; ++row)
        lookahead.add(tensor, first + row * length * bytes, count * kOut * bytes);
    }
  }

  // Where a pixel holds several strips, the others' lines belong to other tasks. Each vector of filters
  // stands for its share of the tiles.
  void queue_pixels(const float* tensor, int64_t block, int64_t filter, Lookahead& lookahead) const {
    const int64_t length = conv_.along.output, pixel = conv_.y_layout.block, turn = filter % kStrip / L;
    for_each_tile(block, [&](int64_t index, int64_t image, int64_t y, int64_t x) {
      if (index % kStripVectors != turn) return;
      const int64_t corner = conv_.y_layout.at(image, filter - turn * L, y * length + x);
      for (int at = 0; at < kOut * kOut; ++at)
        lookahead.add(tensor, (corner + (at / kOut * length + at % kOut) * pixel) * sizeof(float),
                      kStrip * sizeof(float));
    });
  }

  // Calls visit(tile's index in the block, channel, that channel's first element in the tile's image, first
  // row, first column). Vectors that lie side by side in memory come one after another.
  template <class Visit>
  ONNXSHIFT_INLINE void for_each_vector(int64_t block, const Layout& layout, int64_t begin, int64_t end,
                                        Visit&& visit) const {
    for (int64_t stop; begin < end; begin = stop) {
      stop = std::min(end, round_up(begin + 1, layout.block));
      const int64_t plane = layout.at(0, begin, 0) - begin, image_size = layout.channels * layout.pixels;
      for_each_tile(block, [&](int64_t index, int64_t image, int64_t y, int64_t x) ONNXSHIFT_LAMBDA {
        for (int64_t channel = begin; channel < stop; channel += L)
          visit(index, channel, plane + image * image_size + channel, y, x);
      });
    }
  }

  // Calls visit(index in the block, image, first row, first column).
  template <class Visit>
  ONNXSHIFT_INLINE void for_each_tile(int64_t block, Visit&& visit) const {
    const int64_t first = block * block_tiles_, count = tiles_in(block);
    int64_t image = first / per_image_, y = first % per_image_ / across_ * kOut, x = first % across_ * kOut;
    for (int64_t index = 0; index < count; ++index) {
      visit(index, image, y, x);
      if ((x += kOut) < conv_.along.output) continue;
      x = 0;
      if ((y += kOut) >= conv_.down.output) y = 0, ++image;
    }
  }

  const Convolution3x3& conv_;
  const float* weights_;
  const int64_t channels_, across_, per_image_, total_;
  int64_t block_tiles_;
};

}  // namespace

bool Winograd::pays(const Convolution3x3& conv) {
  // With few tiles, reading or making the weights takes over. These costs are in the same unit.
  constexpr double kReadCached = 4, kRead = 16, kMake = 128;
  const Filters& filters = conv.filters;
  const double read = filters.channels * filters.count <= 64 * 64 ? kReadCached : kRead;
  const double kernels = double(filters.channels) * conv.vectors();
  const double weights = kernels * kPoints * (filters.constant ? read : kMake);
  return conv.batch * tiles_in_image(conv) * tile_cost(conv) + weights <
         kernels * (conv.taps_inside() + kTaps * read);
}

Winograd::Winograd(const Filters& filters, Runtime& runtime)
    : weights_(checked_product({round_up(filters.count, L), filters.channels, kPoints})) {
  const int64_t depth = filters.channels;
  MaskSearch masks(filters);
  parallel_for(runtime, ceil_div(filters.count, L), [&](int64_t vector, Scratch& scratch) {
    const int64_t filter = vector * L, strip = filter / kStrip, width = strip_width(filters, strip);
    const float* taps = filters.read_vector(filter, scratch);
    masks.add(filters, taps);
    float* target = weights_.data() + strip * kStrip * kPoints * depth + filter % kStrip;
    for (int64_t channel = 0; channel < depth; ++channel) {
      const float* kernel = taps + filters.place(channel, 0) * L;
      transform_square<kSide, kIn, transform_filter>(
          [&](int i, int j)
              ONNXSHIFT_LAMBDA { return load(kernel + (i * kSide + j) * filters.channel_block * L); },
          [&](int i, int j, V value)
              ONNXSHIFT_LAMBDA { store(target + ((i * kIn + j) * depth + channel) * width, value); });
    }
  });
  if (masks.found()) weights_ = {};
}

bool Winograd::run(const Convolution3x3& conv, Runtime& runtime) const {
  const int64_t strips = ceil_div(conv.filters.count, kStrip), channels = conv.filters.channels;
  const Tiling tiling(conv, weights_.data());
  const int64_t block_size = kPoints * tiling.input_pitch();
  std::atomic<bool> finite{true};

  if (tiling.blocks >= tiling.wanted || strips == 1) {
    const int64_t grain = tiling.wanted < wanted_tasks() ? ceil_div(tiling.blocks, tiling.wanted) : 1;
    parallel_ranges(runtime, tiling.blocks, grain, [&](int64_t begin, int64_t end, Scratch& scratch) {
      float *inputs = scratch.take<float>(block_size),
            *sums = scratch.take<float>(kPoints * tiling.sum_pitch());
      for (int64_t block = begin; block < end; ++block) {
        tiling.transform_inputs(block, 0, channels, inputs);
        for (int64_t strip = 0; strip < strips; ++strip) {
          if (!tiling.finish_strip(block, strip, inputs, sums)) finite = false;
        }
      }
    });
    return finite;
  }

  // Too few blocks to go round the threads: transform them all first, and then cut by filters too.
  constexpr int64_t kChannels = 64;
  Scratch shared(runtime);
  float* inputs = shared.take<float>(tiling.blocks * block_size);
  const int64_t parts = ceil_div(channels, kChannels);
  parallel_for(runtime, tiling.blocks * parts, [&](int64_t task, Scratch&) {
    const int64_t block = task / parts, channel = task % parts * kChannels;
    tiling.transform_inputs(block, channel, std::min(channel + kChannels, channels),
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
