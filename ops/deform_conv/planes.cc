#include "deform_conv/planes.h"

#include <algorithm>

#include "core/scratch.h"
#include "deform_conv/corners.h"
#include "simd/gemm.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

using V = Vec<float>;
using Ints = Vec<int>;
constexpr int L = kLanes<float>, kStrip = kStripWidth<float>;
constexpr int kRunPixels = 256;  // located at once, so that their corners stay in the first-level cache
// A tile is long enough to write its rows as streams, while its panel stays in the second-level cache.
constexpr int64_t kLongestTile = 1024, kPanelElements = 48 * 1024, kMostDepth = 4096;

// The cells of a vector of samples. The input has no border, so a cell that overhangs it is moved in.
struct Cells {
  Ints first;
  V weights[4];
  Ints kept[4];  // all ones where the corner counts
};

// Some filters of some pixels of one image.
struct Task {
  int64_t image, pixel, pixels, first_filter, end_filter;
};

class PlaneSampler {
 public:
  PlaneSampler(const DeformProblem& problem, const Tap* taps, int64_t image, int64_t pixel, int pixels)
      : problem_(problem), taps_(taps), image_(image), pixel_(pixel), pixels_(pixels) {
    const DeformAxis &height = problem.axes[1], &width = problem.axes[2];
    int x = pixel % width.output, y = pixel / width.output;
    for (int p = 0; p < round_up(pixels, L); ++p) {
      anchors_[0][p] = x * width.stride - width.pad;
      anchors_[1][p] = y * height.stride - height.pad;
      if (p + 1 < pixels && ++x == width.output) x = 0, ++y;
    }
  }

  // Writes [channel][tap][pixel], for channels `first` up to `end`.
  void sample(int64_t first, int64_t end, float* panel, int64_t pitch) {
    const int64_t sharing = problem_.channels / problem_.offset_group, size = problem_.x_layout.pixels;
    const float* const image = static_cast<const float*>(problem_.x) + image_ * problem_.channels * size;
    if (pixels_ <= 3) return sample_few(image, first, end, panel, pitch);
    const int64_t taps = problem_.taps, vectors = ceil_div(pixels_, L), at_once = kRunPixels / L / vectors;
    // A move is a tap of an offset group. Those of few pixels are located together, so that they overlap in
    // time.
    int64_t group = first / sharing, tap = 0;
    for (int64_t move = group * taps, last = ceil_div(end, sharing) * taps; move < last; move += at_once) {
      const int64_t count = std::min(at_once, last - move);
      for (int64_t i = 0, t = tap; i < count; ++i, t = t + 1 < taps ? t + 1 : 0)
        locate_tap(move + i, taps_[t], cells_ + i * vectors);
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t c = std::max(first, group * sharing); c < std::min(end, (group + 1) * sharing); ++c) {
          gather(image + c * size, cells_ + i * vectors, vectors,
                 panel + ((c - first) * taps + taps_[tap].in_weights) * pitch, tap == 0 && vectors > 1);
        }
        if (++tap == taps) tap = 0, ++group;
      }
    }
  }

 private:
  const float* field(const void* tensor, const Layout& layout, int64_t channel) const {
    return static_cast<const float*>(tensor) + (image_ * layout.channels + channel) * layout.pixels + pixel_;
  }

  // A vector would be nearly empty, so this takes one sample at a time.
  void sample_few(const float* image, int64_t first, int64_t end, float* panel, int64_t pitch) const {
    const DeformProblem problem = problem_;
    const int64_t sharing = problem.channels / problem.offset_group, taps = problem.taps;
    const int height = problem.axes[1].size, width = problem.axes[2].size;
    for (int64_t row = 0; row < (end - first) * taps; ++row) store(panel + row * pitch, V{});
    for (int64_t t = 0; t < taps; ++t) {
      const Tap tap = taps_[t];
      for (int p = 0; p < pixels_; ++p) {
        for (int64_t group = first / sharing, channel = first; channel < end; ++group) {
          const float* const offsets =
              field(problem.offset, problem.offset_layout, (group * taps + t) * problem.rank) + p;
          const auto position = [&](int bit, int a, int size) ONNXSHIFT_LAMBDA {
            const float offset = bit < problem.rank ? offsets[tap.component[a] * problem.y_layout.pixels] : 0;
            return locate(anchors_[bit][p] + tap.shift[a], (offset + tap.lead[a]) * problem.offset_scale,
                          size);
          };
          const auto x = position(0, 2, width), y = position(1, 1, height);
          float gain = problem.mask ? field(problem.mask, problem.mask_layout,
                                            problem.mask_logits_at + group * taps + t)[p]
                                    : 1;
          if (problem.mask_logits_at) gain = sigmoid<float>(splat(gain))[0];
          for (const int64_t last = std::min(end, (group + 1) * sharing); channel < last; ++channel) {
            const auto row = [&](int at) ONNXSHIFT_LAMBDA {
              if (at < 0 || at >= height || x.cell == kOutside) return 0.0f;
              const float* const pixels = image + channel * problem.x_layout.pixels + int64_t{at} * width;
              return (1 - x.fraction) * (x.cell >= 0 ? pixels[x.cell] : 0) +
                     x.fraction * (x.cell + 1 < width ? pixels[x.cell + 1] : 0);
            };
            panel[((channel - first) * taps + tap.in_weights) * pitch + p] =
                gain * ((1 - y.fraction) * row(y.cell) + y.fraction * row(y.cell + 1));
          }
        }
      }
    }
  }

  ONNXSHIFT_INLINE void locate_tap(int64_t index, const Tap& tap, Cells* to) const {
    const DeformProblem& problem = problem_;
    const float* const offsets = field(problem.offset, problem.offset_layout, index * problem.rank);
    const float* const masks =
        problem.mask ? field(problem.mask, problem.mask_layout, problem.mask_logits_at + index) : nullptr;
    // Each channel of the field is a stream of its own, so this fetches a later one. After the last come the
    // next pixels.
    const int64_t moves = problem.offset_group * problem.taps,
                  plane = problem.y_layout.pixels * sizeof(float);
    const int64_t later = index + 2 < moves ? 2
                          : moves > 1       ? 2 - moves
                                            : 0,
                  onward = later == 2 ? 0 : pixels_ * sizeof(float);
    for (int p = 0; p < pixels_; p += L) {
      for (int axis = 0; axis < 2; ++axis)
        prefetch(uintptr_t(offsets + p) + (later * problem.rank + axis) * plane + onward);
      if (masks) prefetch(uintptr_t(masks + p) + later * plane + onward);
      const V gain = masks ? load_up_to(masks + p, pixels_ - p) : splat(1.0f);
      V weights[4] = {problem.mask_logits_at ? sigmoid<float>(gain) : gain};
      Ints first{}, kept[4] = {splat(-1)};
      unroll<2>([&](auto bit) ONNXSHIFT_LAMBDA {
        constexpr int a = kMaxRank - 1 - bit;
        const int size = problem.axes[a].size;
        const V offset =
            bit < problem.rank
                ? load_up_to(offsets + tap.component[a] * problem.y_layout.pixels + p, pixels_ - p)
                : V{};
        const auto [cell, outside, fraction] =
            locate_lanes<float>(load(anchors_[bit] + p) + tap.shift[a],
                                (offset + float(tap.lead[a])) * problem.offset_scale, size);
        // Moved in by a pixel, a cell's two corners change places. On an axis of one pixel, the second never
        // counts.
        const Ints pair = splat(size > 1 ? -1 : 0), inside = ~(outside >> 31);
        const Ints before = cell == -1, after = (cell == size - 1) & pair;
        const V low = before | after ? fraction : 1 - fraction,
                high = before | after ? 1 - fraction : fraction;
        first += ((cell + after - before) & inside) * (bit ? problem.axes[2].size : 1);
        for (int corner = 0; corner < 1 << bit; ++corner) {
          weights[corner + (1 << bit)] = weights[corner] * high;
          weights[corner] *= low;
          kept[corner + (1 << bit)] = kept[corner] & inside & ~before & pair;
          kept[corner] &= inside & ~after;
        }
      });
      *to++ = {first, {weights[0], weights[1], weights[2], weights[3]}, {kept[0], kept[1], kept[2], kept[3]}};
    }
  }

  // Meanwhile it may fetch the part of the next plane that these pixels are likely to read.
  ONNXSHIFT_INLINE void gather(const float* plane, const Cells* cells, int64_t count, float* to,
                               bool fetches) const {
    const int64_t width = problem_.axes[2].size, below = problem_.axes[1].size > 1 ? width : 0;
    const int64_t step = L * sizeof(float) * problem_.axes[1].stride * problem_.axes[2].stride;
    const int lines = fetches ? std::min<int64_t>(ceil_div(step, 64), 4) : 0;
    uintptr_t ahead =
        uintptr_t(plane) +
        (problem_.x_layout.pixels + (anchors_[1][0] + 2) * width + anchors_[0][0]) * sizeof(float);
    for (const Cells* const end = cells + count; cells != end; ++cells, to += L, ahead += step) {
      for (int line = 0; line < lines; ++line) prefetch(ahead + 64 * line);
      V corners[4], sum{};
      const int* const first = reinterpret_cast<const int*>(&cells->first);
      gather_pairs<float>(plane, first, corners);
      gather_pairs<float>(plane + below, first, corners + 2);
      for (int corner = 0; corner < 4; ++corner)
        sum += cells->weights[corner] * V(Ints(corners[corner]) & cells->kept[corner]);
      store(to, sum);
    }
  }

  const DeformProblem& problem_;
  const Tap* const taps_;
  const int64_t image_, pixel_;
  const int pixels_;
  int anchors_[2][kRunPixels];  // where each pixel's window begins: its column, then its row
  Cells cells_[kRunPixels / L];
};

// Some filters of one group, and the samples of its channels.
struct RowProduct {
  const float *weights, *bias, *panel;
  float* y;
  int64_t depth, pitch, y_pitch, pixels;
  const Activation& activation;
};

// Works along `Rows` rows of the output from pixel `p` on, and returns where too few are left for a tile.
template <int Rows, int Vectors>
__attribute__((noinline)) int64_t multiply_rows(const RowProduct& product, int64_t p) {
  const int64_t depth = product.depth, pitch = product.pitch, y_pitch = product.y_pitch;
  for (; product.pixels - p > (Vectors - 1) * L; p += Vectors * L) {
    RegisterTile<float, Rows, Vectors> tile;
    float* const y = product.y + p;
    tile.each([&](int i, int j, V& sum) ONNXSHIFT_LAMBDA {
      sum = splat(product.bias ? product.bias[i] : 0);
      if (j * L % 16 == 0) prefetch(uintptr_t(y) + ((i + Rows) * y_pitch + j * L) * sizeof(float));
    });
    int64_t rows[Rows];
    for (int i = 0; i < Rows; ++i) rows[i] = opaque(i * depth);
    const float *weights = product.weights, *samples = product.panel + p;
    for (const float* const end = weights + depth; weights != end; ++weights, samples += pitch) {
      tile.add_products([&](int i) ONNXSHIFT_LAMBDA { return weights[rows[i]]; },
                        [&](int j) ONNXSHIFT_LAMBDA { return load(samples + j * L); });
    }
    const int64_t rest = product.pixels - p - (Vectors - 1) * L;
    tile.each([&](int i, int j, V& sum) ONNXSHIFT_LAMBDA {
      j + 1 < Vectors ? store(y + i * y_pitch + j * L, sum) : store_up_to(y + i * y_pitch + j * L, sum, rest);
    });
  }
  return p;
}

template <int Rows>
void multiply_filters(RowProduct product, int64_t filters) {
  const RowProduct all = product;
  for (int64_t next = 0; next < filters; next += Rows) {
    const int64_t filter = std::min(next, filters - Rows);  // the last tile may repeat some rows
    product.weights = all.weights + filter * all.depth;
    product.bias = all.bias ? all.bias + filter : nullptr;
    product.y = all.y + filter * all.y_pitch;
    const int64_t done = multiply_rows<Rows, kStripVectors>(product, 0);
    if (done < all.pixels) multiply_rows<Rows, 1>(product, done);
    const Activation activation = all.activation;
    for (int i = 0; activation.enabled && i < Rows; ++i) {
      float* const row = product.y + i * all.y_pitch;
      for (int64_t p = 0; p < all.pixels; p += L)
        store_up_to(row + p, activate(load_up_to(row + p, all.pixels - p), activation), all.pixels - p);
    }
  }
}

void run_task(const DeformProblem& problem, const Tap* taps, float* y, const Task& task, Scratch& scratch) {
  const int64_t channels = problem.channels / problem.group, filters = problem.filters / problem.group;
  const int64_t first_group = task.first_filter / filters, end_group = ceil_div(task.end_filter, filters);
  // An odd number of vectors spreads the panel's rows over the cache.
  const int64_t depth = channels * problem.taps, pitch = (ceil_div(task.pixels, L) | 1) * L;
  float* const panel = scratch.take<float>((end_group - first_group) * depth * pitch);
  for (int64_t p = 0; p < task.pixels; p += kRunPixels) {
    PlaneSampler(problem, taps, task.image, task.pixel + p, std::min<int64_t>(kRunPixels, task.pixels - p))
        .sample(first_group * channels, end_group * channels, panel + p, pitch);
  }
  for (int64_t group = first_group; group < end_group; ++group) {
    const int64_t first = std::max(task.first_filter, group * filters), y_pitch = problem.y_layout.pixels;
    const int64_t count = std::min(task.end_filter, (group + 1) * filters) - first;
    const RowProduct product{static_cast<const float*>(problem.weights) + first * depth,
                             problem.bias ? static_cast<const float*>(problem.bias) + first : nullptr,
                             panel + (group - first_group) * depth * pitch,
                             y + (task.image * problem.filters + first) * y_pitch + task.pixel,
                             depth,
                             pitch,
                             y_pitch,
                             task.pixels,
                             problem.activation};
    // Of the tiles that fit, the one that repeats fewer rows.
    if (count >= 6 && (count > 24 || round_up(count, 6) <= round_up(count, 4))) {
      multiply_filters<6>(product, count);
    } else {
      count >= 4 ? multiply_filters<4>(product, count) : multiply_filters<1>(product, count);
    }
  }
}

// Measured cycles, for a sample of one channel and for a multiply of one vector.
constexpr double kGather = 2.1, kMultiply = 0.52;

double sampling_cycles(const DeformProblem& problem) { return kGather * problem.channels * problem.taps; }

double product_cycles(const DeformProblem& problem) {
  return kMultiply * problem.channels * problem.taps * problem.filters / problem.group / L;
}

// What the other method spends on an output pixel, apart from the multiplies that it needs.
double blending_cycles(const DeformProblem& problem) {
  constexpr double kCopy = 0.6, kWrite = L == 16 ? 0.35 : 0.25, kBlend = 5, kGatherInBorder = 1.4,
                   kTranspose = 4, kStep = 300, kSetup = 4000;
  const double sharing = problem.channels / problem.offset_group, filters = problem.filters / problem.group;
  const double pixels = problem.y_layout.pixels, all_pixels = pixels * problem.batch;
  const double idle_lanes = round_up(filters, L) / filters - 1, vectors = ceil_div(sharing, L);
  const bool depthwise = problem.channels == problem.group && filters == 1,
             thin = !depthwise && idle_lanes > 1 / 3.0;
  const double sample = std::min(vectors * (kBlend + thin * kTranspose),
                                 sharing * (problem.taps > 1 ? kGatherInBorder : kGather));
  return kCopy * problem.channels * problem.x_layout.pixels / pixels + kWrite * problem.filters +
         problem.offset_group * (problem.taps * sample + kStep / std::min(all_pixels, 64.0)) +
         (depthwise || thin ? 0 : idle_lanes * product_cycles(problem)) + kSetup / all_pixels;
}

}  // namespace

bool suits_planes(const DeformProblem& problem) {
  const bool channels_first =
      problem.x_layout.block == 1 && problem.offset_layout.block == 1 && problem.y_layout.block == 1;
  if (!problem.offset || problem.dtype != DType::kFloat32 || !channels_first || problem.rank > 2 ||
      problem.axes[2].size == 1 || problem.channels * problem.taps > kMostDepth)
    return false;
  const double pixels = problem.y_layout.pixels, product = product_cycles(problem);
  return (sampling_cycles(problem) + product) * round_up(pixels, L) / pixels <
         product + blending_cycles(problem);
}

void convolve_planes(const DeformProblem& problem, float* y, Runtime& runtime) {
  Scratch shared(runtime);
  Tap* const taps = shared.take<Tap>(problem.taps);
  for (int tap = 0; tap < problem.taps; ++tap) taps[tap] = describe_tap(problem, tap);

  const int64_t pixels = problem.y_layout.pixels, strips = ceil_div(pixels, kStrip);
  const double cycles = sampling_cycles(problem) + product_cycles(problem) + problem.filters / 4.0;
  const int64_t wanted = ceil_div(tasks_for(cycles * problem.batch * pixels), problem.batch);
  const int64_t longest =
      std::clamp<int64_t>(kPanelElements / (problem.channels * problem.taps), kStrip, kLongestTile);
  const int64_t tiles = std::min(strips, round_up(ceil_div(strips, longest / kStrip), wanted));
  // Few tiles are cut by filters as well, which repeats the sampling of a group.
  const int64_t most_parts =
      std::max<double>(problem.group, product_cycles(problem) / sampling_cycles(problem));
  const int64_t parts = std::min({ceil_div(wanted, tiles), most_parts, problem.filters});
  parallel_for(runtime, problem.batch * tiles * parts, [&](int64_t index, Scratch& scratch) {
    const int64_t tile = index % tiles, part = index / tiles % parts;
    const int64_t pixel = strips * tile / tiles * kStrip,
                  end = std::min(pixels, strips * (tile + 1) / tiles * kStrip);
    run_task(problem, taps, y,
             {index / tiles / parts, pixel, end - pixel, problem.filters * part / parts,
              problem.filters * (part + 1) / parts},
             scratch);
  });
}

ONNXSHIFT_TARGET_END
