// A task sorts some output pixels by which of their taps lie inside the image. Pixels of one kind share a
// register tile, whatever rows or images they come from, so thin and tiny maps fill their tiles too.
// A single tiny image has too few pixels of a kind, so there each tap takes all the pixels that use it.
// The task then goes through the channels in chunks whose weights stay in the first-level cache.
#include "conv/direct.h"

#include "simd/gemm.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<float>;
constexpr int kMostSpans = 2 * kSide + 1;                 // of outputs with the same taps, along an axis
constexpr int64_t kMostPixels = 192, kFewestPixels = 48;  // in a task
constexpr int64_t kTinyPixels = kMostPixels / (kTaps + 2);
constexpr int64_t kChunkBytes = kVectorBytes == 64 ? 36 << 10 : 18 << 10;

// Outputs along one axis that have the same taps inside the image.
struct Span {
  int begin, end, first_tap, end_tap;
};

Span span_from(const DeformAxis& axis, int output) {
  const int first_tap = std::clamp(axis.pad - output, 0, kSide);
  const int end_tap = std::clamp(axis.size + axis.pad - output, 0, kSide);
  const int end = first_tap == kSide                   ? axis.pad - kSide + 1
                  : end_tap == 0                       ? axis.output
                  : first_tap == 0 && end_tap == kSide ? axis.size + axis.pad - kSide + 1
                                                       : output + 1;
  return {output, std::min(end, axis.output), first_tap, end_tap};
}

// The outputs that have this tap inside the image.
Span span_of_tap(const DeformAxis& axis, int tap) {
  return {axis.pad - tap, axis.size + axis.pad - tap, tap, tap + 1};
}

// Where a pixel's window begins in the input, and where the pixel is in the output.
struct Pixel {
  int64_t x, y;
};

// Pixels with the same taps. In both operands, a row of taps over a block of channels is one even run.
struct Group {
  const Pixel* pixels;
  int count, rows;
  int64_t run;
  int64_t x_at, weights_at;  // where the first run is, in a window and in a filter
  bool opens, closes;        // whether it is the first, and the last, group that holds these pixels
};

// Some blocks of channels, for one strip of filters.
struct Chunk {
  const float *x, *weights, *bias, *addend;
  float* y;
  int64_t blocks;
  int64_t x_row, x_block, weights_step, weights_row;
  int64_t weights_at[kStripVectors], y_at[kStripVectors];
  bool first, last;
  Activation activation;
};

// Unless its loads already bound it, it meanwhile fetches the weights that lie `ahead` bytes from its own.
template <int Rows, int Vectors>
__attribute__((noinline)) void convolve_tile(const Chunk& chunk, const Group& group, const Pixel* pixels,
                                             int64_t ahead) {
  RegisterTile<float, Rows, Vectors> tile;
  const auto place = [&](int i, int j) ONNXSHIFT_LAMBDA { return pixels[i].y + chunk.y_at[j]; };
  if (chunk.first && group.opens) {
    tile.each([&](int, int j, auto& sum) ONNXSHIFT_LAMBDA { sum = load(chunk.bias + j * L); });
  } else {
    tile.each([&](int i, int j, auto& sum) ONNXSHIFT_LAMBDA { sum = load(chunk.y + place(i, j)); });
  }

  int64_t x_at[Rows], weights_at[Vectors];
  unroll<Rows>([&](auto i) ONNXSHIFT_LAMBDA { x_at[i] = i ? pixels[i].x - pixels[0].x : 0; });
  unroll<Vectors>([&](auto j) ONNXSHIFT_LAMBDA { weights_at[j] = j ? chunk.weights_at[j] : 0; });
  const int64_t step = chunk.weights_step;
  for (int64_t block = 0; block < chunk.blocks; ++block) {
    for (int row = 0; row < group.rows; ++row) {
      const float* x = chunk.x + (pixels[0].x + group.x_at + block * chunk.x_block + row * chunk.x_row);
      const float* weights = chunk.weights + (group.weights_at + (block * kSide + row) * chunk.weights_row);
      const float* const end = x + group.run;
      do {
        if (Rows * Vectors > 8 || Vectors == 2) prefetch<kSecondLevel>(uintptr_t(weights) + ahead);
        tile.add_products([&](int i) ONNXSHIFT_LAMBDA { return x[x_at[i]]; },
                          [&](int j) ONNXSHIFT_LAMBDA { return load(weights + weights_at[j]); });
        weights += step;
      } while (++x != end);
    }
  }

  const bool last = chunk.last && group.closes;
  if (last && chunk.addend)
    tile.each([&](int i, int j, auto& sum) ONNXSHIFT_LAMBDA { sum += load(chunk.addend + place(i, j)); });
  if (const Activation activation = chunk.activation; last && activation.enabled)
    tile.each([&](int, int, auto& sum) ONNXSHIFT_LAMBDA { sum = activate(sum, activation); });
  // Copies, since a store could alias the originals.
  int64_t columns[Vectors];
  unroll<Vectors>([&](auto j) ONNXSHIFT_LAMBDA { columns[j] = chunk.y_at[j]; });
  float* rows[Rows];
  unroll<Rows>([&](auto i) ONNXSHIFT_LAMBDA { rows[i] = chunk.y + pixels[i].y; });
  tile.each([&](int i, int j, auto& sum) ONNXSHIFT_LAMBDA { store(rows[i] + columns[j], sum); });
}

// At most kMostPixels outputs, numbered across the whole batch.
class Task {
 public:
  Task(const Convolution3x3& conv, int64_t first, int count)
      : conv_(conv),
        by_taps_(conv.batch == 1 && conv.y_layout.pixels > 1 && conv.y_layout.pixels <= kTinyPixels) {
    const DeformAxis &down = conv.down, &along = conv.along;
    const Layout &from = conv.x_layout, &to = conv.y_layout;
    Row rows[kMostPixels], *rows_end = rows;
    int64_t image = first / to.pixels;
    int y = first % to.pixels / along.output;
    for (int x = first % along.output; count > 0; x = 0) {
      const int length = std::min(count, along.output - x);
      const int64_t window = int64_t{y - down.pad} * along.size - along.pad;
      *rows_end++ = {{image * from.channels * from.pixels + window * from.block,
                      image * to.channels * to.pixels + int64_t{y} * along.output * to.block},
                     y,
                     x,
                     x + length};
      count -= length;
      if (++y == down.output) y = 0, ++image;
    }
    if (!by_taps_) {
      for (Span tall{}; tall.end < down.output;) {
        tall = span_from(down, tall.end);
        for (Span wide{}; wide.end < along.output;)
          add_group(tall, wide = span_from(along, wide.end), rows, rows_end, true, true);
      }
      return;
    }
    const Span every_row{0, down.output, 0, 0}, every_column{0, along.output, 0, 0};
    add_group(every_row, every_column, rows, rows_end, true, false);
    for (int tap = 0; tap < kTaps; ++tap)
      add_group(span_of_tap(down, tap / kSide), span_of_tap(along, tap % kSide), rows, rows_end, false,
                false);
    add_group(every_row, every_column, rows, rows_end, false, true);
  }

  void run_strip(int64_t strip) const {
    const Filters& filters = conv_.filters;
    const Layout& from = conv_.x_layout;
    const int64_t filter = strip * kStripWidth<float>, start = filters.layout().at(0, filter, 0);
    const int vectors = std::min<int64_t>(kStripVectors, conv_.vectors() - strip * kStripVectors);

    Chunk chunk;
    chunk.bias = conv_.bias + filter;
    chunk.addend = conv_.addend;
    chunk.y = conv_.y;
    chunk.activation = conv_.activation;
    chunk.x_row = conv_.along.size * from.block;
    chunk.x_block = from.pixels * from.block;
    chunk.weights_step = filters.block;
    chunk.weights_row = kSide * from.block * filters.block;
    for (int j = 0; j < vectors; ++j) {
      chunk.weights_at[j] = filters.layout().at(0, filter + j * L, 0) - start;
      chunk.y_at[j] = conv_.y_layout.at(0, filter + j * L, 0);
    }

    // Full tiles can read their weights from the second-level cache, and deeper chunks move fewer sums.
    const int64_t bytes =
        !by_taps_ && pixel_count_ >= kTileRows * group_count_ ? 4 * kChunkBytes : kChunkBytes;
    const int64_t taps = (conv_.down.size > 1 ? kSide : 1) * (conv_.along.size > 1 ? kSide : 1);
    const int64_t depth =
        std::max<int64_t>(bytes / (taps * from.block * vectors * kVectorBytes), 1) * from.block;
    for (int64_t channel = 0; channel < filters.channels; channel += depth) {
      const int64_t here = start + channel * kTaps * filters.block;
      chunk.x = conv_.x + channel * from.pixels;
      chunk.weights = filters.data + here;
      chunk.blocks = std::min(depth, filters.channels - channel) / from.block;
      chunk.first = channel == 0;
      chunk.last = channel + depth >= filters.channels;
      // The tiles take turns to fetch one vector's weights for the next chunk.
      const int64_t next = chunk.last ? filters.layout().at(0, filter + kStripWidth<float>, 0) - here
                                      : depth * kTaps * filters.block;
      unsigned turn = 0;
      for (const Group* group = groups_; group != groups_ + group_count_; ++group) {
        if (group->rows == 0 && !(chunk.first && group->opens) && !(chunk.last && group->closes)) continue;
        for_each_register_tile(group->count, vectors, [&](int row, auto height, auto width) {
          convolve_tile<height, width>(chunk, *group, group->pixels + row,
                                       (next + chunk.weights_at[turn++ % width]) * sizeof(float));
        });
      }
    }
  }

 private:
  // The task's part of one output row.
  struct Row {
    Pixel origin;  // of column 0
    int y, begin, end;
  };

  void add_group(const Span& tall, const Span& wide, const Row* rows, const Row* rows_end, bool opens,
                 bool closes) {
    const int64_t x_block = conv_.x_layout.block, y_block = conv_.y_layout.block;
    Pixel *const first = pixels_ + pixel_count_, *next = first;
    for (const Row* row = rows; row != rows_end; ++row) {
      if (row->y < tall.begin || row->y >= tall.end) continue;
      const Pixel origin = row->origin;
      for (int x = std::max(row->begin, wide.begin), end = std::min(row->end, wide.end); x < end; ++x)
        *next++ = {origin.x + x * x_block, origin.y + x * y_block};
    }
    if (next == first) return;
    const int columns = wide.end_tap - wide.first_tap;
    groups_[group_count_++] = {first,
                               int(next - first),
                               columns ? tall.end_tap - tall.first_tap : 0,
                               columns * x_block,
                               (int64_t{tall.first_tap} * conv_.along.size + wide.first_tap) * x_block,
                               (tall.first_tap * kSide + wide.first_tap) * x_block * conv_.filters.block,
                               opens,
                               closes};
    pixel_count_ += next - first;
  }

  const Convolution3x3& conv_;
  const bool by_taps_;
  Pixel pixels_[kMostPixels];
  Group groups_[kMostSpans * kMostSpans];
  int pixel_count_ = 0, group_count_ = 0;
};

}  // namespace

BlockedFilters::BlockedFilters(const Filters& source, int64_t channel_block, Runtime& runtime)
    : filters{nullptr,
              round_up(source.count, L),
              round_up(source.channels, channel_block),
              L,
              channel_block,
              source.constant},
      storage(checked_product({filters.count, filters.channels, kTaps})) {
  filters.data = storage.data();
  parallel_for(runtime, filters.count / L, [&](int64_t vector, Scratch& scratch) {
    const float* from = source.read_vector(vector * L, scratch);
    float* to = storage.data() + filters.layout().at(0, vector * L, 0);
    for (int64_t channel = 0; channel < filters.channels; ++channel) {
      const int64_t old_place = source.place(channel, 0), new_place = filters.place(channel, 0);
      for (int tap = 0; tap < kTaps; ++tap) {
        store(to + (new_place + tap * channel_block) * L,
              channel < source.channels ? load(from + (old_place + tap * source.channel_block) * L)
                                        : Vec<float>{});
      }
    }
  });
}

void convolve_directly(const Convolution3x3& conv, Runtime& runtime) {
  const int64_t pixels = conv.batch * conv.y_layout.pixels, strips = ceil_div(conv.vectors(), kStripVectors);
  // A weight costs about as much to read as two multiplies.
  const double multiplies = (conv.taps_inside() + 2 * kTaps) * conv.filters.channels * conv.vectors();
  const int64_t wanted = tasks_for(multiplies / 2);
  // A cut by filters reads no weight twice, so it comes before smaller blocks of pixels.
  int64_t blocks = ceil_div(pixels, kMostPixels);
  const int64_t parts = std::min(strips, ceil_div(wanted, blocks));
  blocks = std::max(blocks, std::min(wanted / parts, ceil_div(pixels, kFewestPixels)));
  // Two threads share an even number of tasks evenly, unless the strips differ.
  const bool uneven = blocks * parts % 2 || (blocks % 2 && conv.vectors() % (parts * kStripVectors));
  if (wanted > 1 && uneven && pixels >= 2 * kTileRows) ++blocks;
  const int64_t tasks = blocks * parts;
  const auto edge = [&](int64_t block) { return pixels / blocks * block + std::min(block, pixels % blocks); };
  // Neighbouring tasks tend to run on one core. They share the larger of the two operands.
  const bool shares_weights =
      conv.filters.count * kTaps > pixels && conv.vectors() % (parts * kStripVectors) == 0;
  parallel_ranges(runtime, tasks, wanted < wanted_tasks() ? ceil_div(tasks, wanted) : 1,
                  [&](int64_t begin, int64_t end, Scratch&) {
                    for (int64_t index = begin; index < end; ++index) {
                      const int64_t block = shares_weights ? index % blocks : index / parts;
                      const int64_t part = shares_weights ? index / blocks : index % parts;
                      const Task task(conv, edge(block), edge(block + 1) - edge(block));
                      for (int64_t strip = strips * part / parts; strip < strips * (part + 1) / parts;
                           ++strip)
                        task.run_strip(strip);
                    }
                  });
}

ONNXSHIFT_TARGET_END
