// A task sorts some output pixels by which of their taps lie inside the image. Pixels of one kind share a
// register tile, whatever rows or images they come from, so thin and tiny maps fill their tiles too.
// It then goes through the channels in chunks whose weights stay in the first-level cache.
#include "conv/direct.h"

#include "core/scratch.h"
#include "simd/gemm.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<float>, kKinds = 1 << 2 * kSide;
constexpr int64_t kMostPixels = 192, kFewestPixels = 48;  // in a task
constexpr int64_t kChunkBytes = kVectorBytes == 64 ? 36 << 10 : 18 << 10;
constexpr int64_t kCachedBytes = 256 << 10;    // more weights than this are fetched ahead
constexpr int64_t kTaskMultiplies = 16 << 10;  // of vectors; fewer do not repay waking a thread
constexpr int64_t kPlanesInRun = 8;            // more would evict each other, at a pitch of a power of two

// Where a pixel's window begins in the input, and where the pixel is in the output.
struct Pixel {
  int64_t x, y;
};

// Pixels with the same taps, and where each tap is from the start of a window and of a filter.
struct Group {
  const Pixel* pixels;
  int count, taps;
  int64_t x_at[kTaps], weights_at[kTaps];
};

// Some channels of one strip of filters. They come in runs, within which both operands have a constant step.
struct Chunk {
  const float *x, *weights, *bias, *addend;
  float* y;
  int64_t channels, run;
  int64_t x_step, x_run_step, weights_step, weights_run_step;
  int64_t weights_at[kStripVectors], y_at[kStripVectors];
  bool first, last;
  Activation activation;
  int fetches;  // from the lookahead, for each tap of a run
};

template <int Rows, int Vectors>
__attribute__((noinline)) void convolve_tile(const Chunk& chunk, const Group& group, const Pixel* pixels,
                                             Lookahead& lookahead) {
  RegisterTile<float, Rows, Vectors> tile;
  const auto place = [&](int i, int j) ONNXSHIFT_LAMBDA { return pixels[i].y + chunk.y_at[j]; };
  if (chunk.first) {
    tile.each([&](int, int j, auto& sum) ONNXSHIFT_LAMBDA { sum = load(chunk.bias + j * L); });
  } else {
    tile.each([&](int i, int j, auto& sum) ONNXSHIFT_LAMBDA { sum = load(chunk.y + place(i, j)); });
  }

  int64_t x_at[Rows], weights_at[Vectors];
  unroll<Rows>([&](auto i) ONNXSHIFT_LAMBDA { x_at[i] = i ? pixels[i].x - pixels[0].x : 0; });
  unroll<Vectors>([&](auto j) ONNXSHIFT_LAMBDA { weights_at[j] = j ? chunk.weights_at[j] : 0; });
  const int64_t x_step = chunk.x_step, weights_step = chunk.weights_step;
  for (int64_t run = 0, left = chunk.channels; left > 0; ++run, left -= chunk.run) {
    for (int tap = 0; tap < group.taps; ++tap) {
      for (int n = chunk.fetches; n > 0 && !lookahead.empty(); --n) lookahead.fetch_next();
      const float* x = chunk.x + (run * chunk.x_run_step + pixels[0].x + group.x_at[tap]);
      const float* weights = chunk.weights + (run * chunk.weights_run_step + group.weights_at[tap]);
      for (int64_t k = std::min(left, chunk.run);; x += x_step, weights += weights_step) {
        tile.add_products([&](int i) ONNXSHIFT_LAMBDA { return x[x_at[i]]; },
                          [&](int j) ONNXSHIFT_LAMBDA { return load(weights + weights_at[j]); });
        if (--k == 0) break;
      }
    }
  }

  if (chunk.last && chunk.addend)
    tile.each([&](int i, int j, auto& sum) ONNXSHIFT_LAMBDA { sum += load(chunk.addend + place(i, j)); });
  if (const Activation activation = chunk.activation; chunk.last && activation.enabled)
    tile.each([&](int, int, auto& sum) ONNXSHIFT_LAMBDA { sum = activate(sum, activation); });
  int64_t columns[Vectors];
  unroll<Vectors>([&](auto j) ONNXSHIFT_LAMBDA { columns[j] = chunk.y_at[j]; });
  float* rows[Rows];
  unroll<Rows>([&](auto i) ONNXSHIFT_LAMBDA { rows[i] = chunk.y + pixels[i].y; });
  tile.each([&](int i, int j, auto& sum) ONNXSHIFT_LAMBDA { store(rows[i] + columns[j], sum); });
}

// At most kMostPixels outputs, numbered across the whole batch.
class Task {
 public:
  Task(const Convolution3x3& conv, int64_t first, int count) : conv_(conv) {
    const DeformAxis &down = conv.down, &along = conv.along;
    const Layout &from = conv.x_layout, &to = conv.y_layout;
    Pixel unsorted[kMostPixels];
    uint8_t kinds[kMostPixels];
    int counts[kKinds] = {};
    int64_t image = first / to.pixels;
    int y = first % to.pixels / along.output, x = first % along.output;
    for (int index = 0; index < count; x = 0) {
      const int rows = taps_inside(down, y) << kSide;
      const int64_t window =
          image * from.channels * from.pixels + (int64_t{y - down.pad} * along.size - along.pad) * from.block;
      const int64_t row = image * to.channels * to.pixels + int64_t{y} * along.output * to.block;
      for (; x < along.output && index < count; ++x, ++index) {
        unsorted[index] = {window + x * from.block, row + x * to.block};
        ++counts[kinds[index] = rows | taps_inside(along, x)];
      }
      if (++y == down.output) y = 0, ++image;
    }
    Pixel *next[kKinds], *end = pixels_;
    for (int kind = 0; kind < kKinds; end += counts[kind++]) {
      next[kind] = end;
      if (counts[kind]) add_group(kind, end, counts[kind]);
    }
    for (int index = 0; index < count; ++index) *next[kinds[index]]++ = unsorted[index];
  }

  void run_strip(int64_t strip) const {
    const Filters& filters = conv_.filters;
    const Layout& from = conv_.x_layout;
    const int64_t filter = strip * kStripWidth<float>;
    const int vectors = std::min<int64_t>(kStripVectors, conv_.vectors() - strip * kStripVectors);
    const float* const weights = filters.data + filters.layout().at(0, filter, 0);

    Chunk chunk;
    chunk.bias = conv_.bias + filter;
    chunk.addend = conv_.addend;
    chunk.y = conv_.y;
    chunk.activation = conv_.activation;
    chunk.run = from.block > 1 ? from.block : kPlanesInRun;
    chunk.x_step = from.block > 1 ? 1 : from.pixels;
    chunk.x_run_step = chunk.run * from.pixels;
    chunk.weights_step = filters.place(1, 0) * filters.block;
    chunk.weights_run_step = chunk.run * kTaps * filters.block;
    for (int j = 0; j < vectors; ++j) {
      chunk.weights_at[j] = filters.data + filters.layout().at(0, filter + j * L, 0) - weights;
      chunk.y_at[j] = conv_.y_layout.at(0, filter + j * L, 0);
    }

    const int64_t run_bytes =
        std::max(__builtin_popcount(used_taps_), 1) * chunk.run * vectors * kVectorBytes;
    const int64_t runs = std::max<int64_t>(kChunkBytes / run_bytes, 1), depth = runs * chunk.run;
    const bool fetches_ahead = filters.source().bytes > kCachedBytes;
    Lookahead lookahead;
    for (int64_t channel = 0; channel < filters.channels; channel += depth) {
      chunk.x = conv_.x + channel * from.pixels;
      chunk.weights = weights + channel * kTaps * filters.block;
      chunk.channels = std::min(depth, filters.channels - channel);
      chunk.first = channel == 0;
      chunk.last = channel + depth >= filters.channels;
      lookahead.clear();
      if (fetches_ahead && !chunk.last) queue_next(chunk, runs, vectors, lookahead);
      chunk.fetches = ceil_div(lookahead.size(), runs * std::max(tile_taps_, 1));
      for (const Group* group = groups_; group != groups_ + group_count_; ++group) {
        for_each_register_tile(group->count, vectors, [&](int row, auto height, auto width) {
          convolve_tile<height, width>(chunk, *group, group->pixels + row, lookahead);
        });
      }
    }
  }

 private:
  void add_group(int kind, const Pixel* pixels, int count) {
    Group& group = groups_[group_count_++];
    group.pixels = pixels, group.count = count, group.taps = 0;
    for (int tap = 0; tap < kTaps; ++tap) {
      const int64_t row = tap / kSide, column = tap % kSide;
      if (!(kind >> kSide >> row & kind >> column & 1)) continue;
      group.x_at[group.taps] = (row * conv_.along.size + column) * conv_.x_layout.block;
      group.weights_at[group.taps++] = tap * conv_.filters.channel_block * conv_.filters.block;
      used_taps_ |= 1 << tap;
    }
    tile_taps_ += ceil_div(count, kTileRows) * group.taps;
  }

  // Queues the weights of the chunk after this one.
  void queue_next(const Chunk& chunk, int64_t runs, int vectors, Lookahead& lookahead) const {
    const Filters& filters = conv_.filters;
    const int64_t tap_size = chunk.weights_run_step / kTaps;
    const int used = filters.channel_block > 1 ? used_taps_ : (1 << kTaps) - 1;
    for (int64_t run = runs; run < 2 * runs; ++run) {
      for (int tap = 0; tap < kTaps; ++tap) {
        for (int j = 0; j < vectors && (used >> tap & 1); j += filters.block / L) {
          lookahead.add(chunk.weights, (chunk.weights_at[j] + (run * kTaps + tap) * tap_size) * sizeof(float),
                        tap_size * sizeof(float));
        }
      }
    }
  }

  const Convolution3x3& conv_;
  Pixel pixels_[kMostPixels];
  Group groups_[kKinds];
  int group_count_ = 0;
  int used_taps_ = 0;  // a bit for each
  int tile_taps_ = 0;  // summed over the register tiles
};

}  // namespace

void convolve_directly(const Convolution3x3& conv, Runtime& runtime) {
  const int64_t pixels = conv.batch * conv.y_layout.pixels, strips = ceil_div(conv.vectors(), kStripVectors);
  const double multiplies = double(conv.batch) * count_taps_inside(conv.down) *
                            count_taps_inside(conv.along) * conv.filters.channels * conv.vectors();
  const int64_t wanted = std::clamp<double>(multiplies / kTaskMultiplies, 1, wanted_tasks());
  // A cut by filters reads no weight twice, so it comes first.
  const int64_t parts = std::min(strips, wanted);
  int64_t blocks = std::max(ceil_div(pixels, kMostPixels),
                            std::min(ceil_div(wanted, parts), ceil_div(pixels, kFewestPixels)));
  if (wanted > 1 && blocks * parts % 2 && pixels >= 2 * kTileRows) ++blocks;
  const int64_t tasks = blocks * parts;
  parallel_ranges(runtime, tasks, wanted > 1 ? 1 : tasks, [&](int64_t begin, int64_t end, Scratch&) {
    const auto edge = [&](int64_t block) {
      return pixels / blocks * block + std::min(block, pixels % blocks);
    };
    for (int64_t index = begin; index < end; ++index) {
      const int64_t block = index / parts, part = index % parts;
      const Task task(conv, edge(block), edge(block + 1) - edge(block));
      for (int64_t strip = strips * part / parts; strip < strips * (part + 1) / parts; ++strip)
        task.run_strip(strip);
    }
  });
}

ONNXSHIFT_TARGET_END
