// The blurs on 8-bit data. Each input row is read once into a ring of working rows, which have the max and
// the border applied. Vectors run along the channels, and on into the next pixels where the channels are few.
#include <algorithm>

#include "quantized/bytes.h"
#include "quantized/cpu.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<int>, V = kVectorBytes;

ONNXSHIFT_INLINE Vec<uint8_t> larger(Vec<uint8_t> a, Vec<uint8_t> b) { return a > b ? a : b; }

class Blur {
 public:
  Blur(const QuantizedBlurProblem& problem, uint8_t* y, Scratch& scratch)
      : problem_(problem),
        down_(problem.geometry.axes[1]),
        across_(problem.geometry.axes[2]),
        channels_(problem.geometry.x_layout.channels),
        taps_(down_.blur.kernel * across_.blur.kernel),
        left_(std::max(across_.blur.pad, 0)),
        end_((across_.blur.output - 1) * across_.blur.stride + across_.blur.kernel - across_.blur.pad),
        step_(across_.blur.stride * channels_),
        together_(channels_ < L ? int((L - channels_) / step_) + 1 : 1),
        y_(y),
        scales_(problem.rescaling, channels_, scratch),
        shares_filter_(!problem.weight_step && !problem.zero_point_step) {
    // The lanes between two outputs' channels make sums that are dropped.
    const auto channel_of = [&](int64_t lane) { return std::min(lane % step_, channels_ - 1); };
    for (int64_t lane = channels_; lane < L; ++lane) {
      scales_.factors[lane] = scales_.factors[channel_of(lane)];
      scales_.addends[lane] = scales_.addends[channel_of(lane)];
    }
    const int64_t channels = shares_filter_ ? L : round_up(channels_, L);
    weights_ = scratch.take<int>(checked_product({channels, taps_ + 1}));
    for (int64_t c = 0; c < channels; ++c) {
      int* const to = weights_ + c / L * L * (taps_ + 1) + c % L;
      const int64_t channel = channel_of(c);
      int sum = 0;
      for (int tap = 0; tap < taps_; ++tap) {
        const int weight = problem.weight(channel, tap);
        to[(tap + 1) * L] = weight;
        sum += weight;
      }
      to[0] = -problem.x_zero_point * sum;
    }
  }

  int64_t rows() const { return problem_.geometry.batch * down_.blur.output; }
  double cycles() const {
    return double(rows()) * across_.blur.output * ceil_div(channels_, L) / together_ * (taps_ + 5);
  }

  // Output rows are counted through the images.
  void run(int64_t begin, int64_t end, Scratch& scratch) const {
    const Window& window = down_.blur;
    const int dense = across_.blur.size + across_.max.kernel - 1;
    const int64_t pitch = round_up((left_ + std::max(end_, dense)) * channels_, V) + 2 * V;
    uint8_t* const ring = scratch.take<uint8_t>(checked_product({window.kernel, pitch}));
    for (int64_t row = begin; row < end; ++row) {
      const int output = int(row % window.output);
      const int kept = row == begin || output == 0 ? 0 : window.kernel - window.stride;
      const uint8_t* lines[kMaxKernel];
      for (int t = 0; t < window.kernel; ++t) {
        const int position = output * window.stride + t;
        uint8_t* const line = ring + position % window.kernel * pitch + left_ * channels_;
        if (t >= kept) read_row(row / window.output, position - window.pad, line);
        lines[t] = line - across_.blur.pad * channels_;
      }
      filter_row(lines, y_ + row * across_.blur.output * channels_);
    }
  }

 private:
  // `line` is where the row's first pixel goes, with the left border before it.
  void read_row(int64_t image, int position, uint8_t* line) const {
    const Border border = problem_.geometry.border;
    const int64_t channels = channels_;
    const int row = border_index(position, down_.blur.size, border), size = across_.blur.size;
    if (row < 0)
      return void(
          __builtin_memset(line - left_ * channels, problem_.x_zero_point, (left_ + end_) * channels));
    read_max(image, row, line);
    const auto pad = [&](int x) {
      const int source = border_index(x, size, border);
      source < 0 ? __builtin_memset(line + x * channels, problem_.x_zero_point, channels)
                 : __builtin_memcpy(line + x * channels, line + source * channels, channels);
    };
    for (int x = -left_; x < 0; ++x) pad(x);
    for (int x = size; x < end_; ++x) pad(x);
  }

  // The padding of the max is 0, which never wins.
  void read_max(int64_t image, int row, uint8_t* line) const {
    const Window vertical = down_.max, horizontal = across_.max;
    const int64_t channels = channels_, bytes = horizontal.size * channels;
    const int first = std::max(row - vertical.pad, 0);
    const int end = std::min(row - vertical.pad + vertical.kernel, vertical.size);
    const uint8_t* from =
        static_cast<const uint8_t*>(problem_.geometry.x) + (image * vertical.size + first) * bytes;
    uint8_t* const inside = line + horizontal.pad * channels;
    copy_unsigned(inside, from, bytes, problem_.flip);
    for (int r = 1; r < end - first; ++r) {
      for_each_vector(from + r * bytes, bytes, problem_.flip,
                      [inside](int64_t i, Vec<uint8_t> pixels)
                          ONNXSHIFT_LAMBDA { store(inside + i, larger(load(inside + i), pixels)); });
    }
    if (horizontal.kernel == 1) return;
    const int after = horizontal.output + horizontal.kernel - 1 - horizontal.size - horizontal.pad;
    __builtin_memset(line, 0, horizontal.pad * channels);
    __builtin_memset(inside + bytes, 0, after * channels);
    for (int64_t i = 0; i < horizontal.output * channels; i += V) {
      Vec<uint8_t> most = load(line + i);
      for (int t = 1; t < horizontal.kernel; ++t) most = larger(most, load(line + i + t * channels));
      store(line + i, most);
    }
  }

  void filter_row(const uint8_t* const* lines, uint8_t* y) const {
    constexpr int kAtOnce = 7;  // vectors, which share each load of a weight
    const int outputs = across_.blur.output, most = kAtOnce * together_;
    if (outputs < most) {
      for (int x = 0; x < outputs; ++x) filter_pixels<1>(lines, x, 1, y);
    } else {
      for (int x = 0; x < outputs; x += most)
        filter_pixels<kAtOnce>(lines, std::min(x, outputs - most), together_, y);
    }
  }

  // Each vector holds `together` output pixels.
  template <int Vectors>
  void filter_pixels(const uint8_t* const* lines, int x, int together, uint8_t* y) const {
    const ChannelScales scales = scales_;
    const int64_t channels = channels_, step = step_, next = step * together;
    const int height = down_.blur.kernel, width = across_.blur.kernel;
    const uint8_t flip = problem_.flip;
    const int64_t weight_step = shares_filter_ ? 0 : taps_ + 1;
    const int* const all_weights = weights_;
    for (int64_t c = 0; c < channels; c += L) {
      const int* weights = all_weights + c * weight_step;
      Vec<int> sums[Vectors];
      unroll<Vectors>([&](auto p) ONNXSHIFT_LAMBDA { sums[p] = load(weights); });
      for (int i = 0; i < height; ++i) {
        const uint8_t* from = lines[i] + x * step + c;
        for (int j = 0; j < width; ++j, from += channels) {
          const Vec<int16_t> weight = Vec<int16_t>(load(weights += L));
          unroll<Vectors>([&](auto p) ONNXSHIFT_LAMBDA {
            sums[p] += pair_products(Vec<int16_t>(load_bytes(from + p * next)), weight);
          });
        }
      }
      if (together > 1) {
        uint8_t bytes[Vectors][L];
        unroll<Vectors>([&](auto p) ONNXSHIFT_LAMBDA {
          store_bytes(bytes[p], round_output(scales.steps(sums[p], 0), scales.rescaling), flip, L);
        });
        uint8_t* to = y + x * channels;
        for (const uint8_t* from : bytes) {
          for (int i = 0; i < together; ++i, to += channels)
            copy_few<L / 2>(to, from + i * step, int(channels));
        }
        return;
      }
      with_constant<0, 1>(scales.rescaling.activation.slope != 1, [&](auto leaks) ONNXSHIFT_LAMBDA {
        unroll<Vectors>([&](auto p) ONNXSHIFT_LAMBDA {
          const Vec<int> bytes =
              round_output<decltype(leaks)::value>(scales.steps(sums[p], c), scales.rescaling);
          store_bytes(y + (x + p) * channels + c, bytes, flip, channels - c);
        });
      });
    }
  }

  const QuantizedBlurProblem& problem_;
  const BlurAxis &down_, &across_;
  const int64_t channels_;
  const int taps_, left_, end_;  // the filter reads a row from -left_ at the earliest, to before end_
  const int64_t step_;           // bytes from one output's window to the next
  const int together_;           // output pixels in a vector
  uint8_t* const y_;
  const ChannelScales scales_;
  const bool shares_filter_;
  int* weights_;  // for each vector of channels: the start of its sums, and then each tap
};

}  // namespace

void QuantizedBlurKernel::run(const Inputs& inputs, Runtime& runtime) {
  const QuantizedBlurProblem problem = attributes_.problem(inputs);
  auto* y = static_cast<uint8_t*>(runtime.allocate_output(attributes_.output_shape(inputs)));
  if (problem.geometry.batch == 0) return;
  Scratch shared(runtime);
  const Blur blur(problem, y, shared);
  parallel_ranges(runtime, blur.rows(), ceil_div(blur.rows(), tasks_for(blur.cycles())),
                  [&](int64_t begin, int64_t end, Scratch& scratch) { blur.run(begin, end, scratch); });
}

ONNXSHIFT_TARGET_END
