// An integer convolution is a matrix product whose left side is sampled a tile of pixels at a time.
#include <algorithm>
#include <optional>

#include "quantized/bytes.h"
#include "quantized/cpu.h"
#include "quantized/plan.h"
#include "quantized/sampler.h"
#include "simd/dot_product.h"
#include "simd/gemm.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<int>;
constexpr int64_t kMostPixels = 96, kPanelBytes = 256 << 10;  // in a tile
constexpr int64_t kBlockBytes = 24 << 10;                     // of weights at a time
constexpr int64_t kCachedWeights = 256 << 10;                 // more bytes than this are fetched ahead

class Convolution {
 public:
  Convolution(const QuantizedConvProblem& problem, const IntegerPlan& plan, void* y, Runtime& runtime)
      : problem_(problem),
        geometry_(problem.geometry),
        plan_(plan),
        y_(y),
        runtime_(runtime),
        shared_(runtime),
        scales_(problem.rescaling, geometry_.filters, shared_),
        row_bytes_(problem.samples() * plan.width),
        starts_(shared_.take<int>(geometry_.filters + L)) {
    const int zero_point =
        problem.sample_zero_point - (plan.depths_a_word == 4 && !plan.depthwise ? kByteShift : 0);
    for (int64_t f = 0; f < geometry_.filters; ++f) starts_[f] = -zero_point * plan.weight_sums[f];
    store(starts_ + geometry_.filters, Vec<int>{});
    if (geometry_.offset) sampler_.emplace(problem, plan.width, shared_);
  }

  void run() {
    const int64_t batch = geometry_.batch, pixels = geometry_.y_layout.pixels;
    const int64_t share = sampler_ ? ceil_div(batch, ceil_div(batch, sampler_->most_images())) : batch;
    for (int64_t first = 0; first < batch; first += share) {
      const int64_t count = std::min(share, batch - first);
      if (sampler_) sampler_->fill(first, count, runtime_);
      run_pixels(first * pixels, count * pixels);
    }
  }

 private:
  void run_pixels(int64_t first, int64_t pixels) const {
    const int64_t strips = plan_.strips.size();
    const double cycles =
        double(pixels) * (plan_.words / L / 2 + row_bytes_ / 8 + geometry_.filters / 4 + 20);
    const int64_t tasks = tasks_for(cycles);
    // Tiles hold whole register tiles. Small ones would spend their time reading the weights, so a layer with
    // few pixels is cut by its filters too, though that repeats the sampling.
    const int64_t units = ceil_div(pixels, kTileRows);
    const int64_t most = std::clamp<int64_t>(kPanelBytes / row_bytes_, kTileRows, kMostPixels) / kTileRows;
    const int64_t fewest = plan_.words * 4 > kCachedWeights ? 48 / kTileRows : 2;
    int64_t tiles = std::max(ceil_div(units, most), std::min(tasks, units / fewest));
    const int64_t parts =
        std::clamp<int64_t>(tasks / tiles, 1, std::min(strips, ceil_div(geometry_.filters, 128)));
    if (tiles > 1 && tiles * parts % 2 && tiles < units) ++tiles;
    parallel_for(runtime_, tiles * parts, [&](int64_t index, Scratch& scratch) {
      const int64_t tile = index % tiles, part = index / tiles;
      const auto edge = [&](int64_t at) {
        return std::min(pixels, (units / tiles * at + std::min(at, units % tiles)) * kTileRows);
      };
      run_task(first + edge(tile), int(edge(tile + 1) - edge(tile)), strips * part / parts,
               strips * (part + 1) / parts, scratch);
    });
  }

  void run_task(int64_t pixel, int pixels, int64_t first_strip, int64_t end_strip, Scratch& scratch) const {
    uint8_t* const panel = scratch.take<uint8_t>(pixels * row_bytes_ + kPanelSlack);
    int* const sums = scratch.take<int>(pixels * kStripWidth<int>);
    const bool gathers = plan_.sections.size() > 1 && !plan_.depthwise;
    const bool converts = (plan_.depths_a_word == 2 || kByteShift) && !plan_.depthwise;
    const int64_t staged = int64_t{pixels} * plan_.depth + kPanelSlack;
    uint8_t* const gathered = gathers ? scratch.take<uint8_t>(staged) : nullptr;
    void* const converted = converts ? scratch.take_bytes(staged, 4 / plan_.depths_a_word) : nullptr;
    Lookahead lookahead;
    if (sampler_) {
      sampler_->queue(pixel + pixels, pixels, lookahead);
      sampler_->sample(pixel, pixels, panel, scratch, lookahead);
    } else {
      copy_windows(problem_, plan_.width, pixel, pixels, panel);
    }
    const int64_t output_bytes = geometry_.filters * (sampler_ ? 1 : sizeof(float));
    if (end_strip - first_strip == int64_t(plan_.strips.size()))
      lookahead.add(y_, pixel * output_bytes, pixels * output_bytes);

    const void* left = nullptr;
    for (int64_t s = first_strip; s < end_strip; ++s) {
      const Strip& strip = plan_.strips[s];
      const Section& section = plan_.sections[strip.section];
      if (s == first_strip || strip.section != plan_.strips[s - 1].section) {
        if (gathers) gather(section, panel, pixels, gathered);
        left = gathers ? gathered : panel;
        if (converts)
          left = convert_rows(static_cast<const uint8_t*>(left), int64_t{pixels} * section.depth, converted);
      }
      if (plan_.depthwise) {
        multiply_channels(strip, panel + section.runs.front().start, pixels, sums);
#ifdef ONNXSHIFT_FOUR_BYTES
      } else if (plan_.depths_a_word == 4) {
        multiply_strip<FourBytes>(strip, left, pixels, sums, lookahead);
#endif
      } else {
        multiply_strip<TwoShorts>(strip, left, pixels, sums, lookahead);
      }
      write(strip, sums, pixel, pixels);
    }
  }

  // Copies a section's runs of each row, one after another.
  void gather(const Section& section, const uint8_t* panel, int pixels, uint8_t* to) const {
    const Run *const first = section.runs.data(), *const last = first + section.runs.size();
    for (const uint8_t* const end = panel + pixels * row_bytes_; panel < end; panel += row_bytes_) {
      for (const Run* run = first; run < last; ++run) {
        const uint8_t* from = panel + run->start;
        const int64_t bytes = run->bytes;
        store(to, load<16>(from));
        for (int64_t i = 16; i < bytes; i += 16) store(to + i, load<16>(from + i));
        to += bytes;
      }
    }
  }

  // To what the product takes in place of unsigned bytes.
  const void* convert_rows(const uint8_t* __restrict from, int64_t count, void* to) const {
    if (plan_.depths_a_word == 2) {
      std::copy_n(from, count, static_cast<int16_t*>(to));
    } else {
      copy_unsigned(static_cast<uint8_t*>(to), from, count, kByteShift);
    }
    return to;
  }

  template <class Words>
  void multiply_strip(const Strip& strip, const void* left, int pixels, int* sums,
                      Lookahead& lookahead) const {
    const int words = plan_.sections[strip.section].depth / plan_.depths_a_word, pitch = strip.vectors * L;
    // A block of weights stays in the first-level cache for all the pixels.
    const int block = int(ceil_div(words, ceil_div(int64_t{words} * pitch * 4, kBlockBytes)));
    for (int at = 0; at < words; at += block) {
      const int count = std::min(block, words - at);
      const int32_t* weights = plan_.weights.data() + strip.weights_at + int64_t{at} * pitch;
      if (plan_.words * 4 > kCachedWeights) lookahead.add(weights, count * pitch * 4, block * pitch * 4);
      multiply<Words, int>({pixels, strip.vectors, count, static_cast<const Words*>(left) + at, words, 1,
                            reinterpret_cast<const Words*>(weights), pitch,
                            at ? sums : starts_ + strip.filter, at ? pitch : 0, sums, pitch},
                           lookahead);
    }
  }

  void multiply_channels(const Strip& strip, const uint8_t* samples, int pixels, int* sums) const {
    const int32_t* const weights = plan_.weights.data() + strip.weights_at;
    const int64_t row = row_bytes_, width = plan_.width, taps = geometry_.taps;
    const Vec<int> start = load(starts_ + strip.filter);
    for_each_register_tile(pixels, 1, [&](int first, auto rows, auto) {
      RegisterTile<int, rows, 1> tile;
      tile.each([&](int, int, Vec<int>& sum) ONNXSHIFT_LAMBDA { sum = start; });
      for (int64_t tap = 0; tap < taps; ++tap) {
        const uint8_t* from = samples + first * row + tap * width;
        const Vec<int16_t> weight = Vec<int16_t>(load(weights + tap * L));
        tile.each([&](int i, int, Vec<int>& sum) ONNXSHIFT_LAMBDA {
          sum += pair_products(Vec<int16_t>(load_bytes(from + i * row)), weight);
        });
      }
      tile.each([&](int i, int, Vec<int>& sum) ONNXSHIFT_LAMBDA { store(sums + (first + i) * L, sum); });
    });
  }

  void write(const Strip& strip, const int* sums, int64_t pixel, int pixels) const {
    const ChannelScales scales = scales_;
    const int64_t row = geometry_.filters, filter = strip.filter, pitch = strip.vectors * L;
    const int filters = strip.filters;
    const auto each_vector = [&](auto* y, auto&& finish) ONNXSHIFT_LAMBDA {
      y += pixel * row + filter;
      for (int p = 0; p < pixels; ++p) {
        for (int f = 0; f < filters; f += L)
          finish(y + p * row + f, scales.steps(load(sums + p * pitch + f), filter + f), filters - f);
      }
    };
    if (!sampler_) {
      return each_vector(static_cast<float*>(y_),
                         [&](float* to, Vec<float> values, int left) ONNXSHIFT_LAMBDA {
                           store_up_to(to, activate(values, scales.rescaling.activation), left);
                         });
    }
    const uint8_t flip = problem_.flip;
    if (filters == kVectorBytes && scales.rescaling.activation.slope == 1) {
      uint8_t* const y = static_cast<uint8_t*>(y_) + pixel * row + filter;
      for (int p = 0; p < pixels; ++p) {
        Vec<int> bytes[4];
        unroll<4>([&](auto v) ONNXSHIFT_LAMBDA {
          bytes[v] = round_output<false>(scales.steps(load(sums + p * pitch + v * L), filter + v * L),
                                         scales.rescaling);
        });
        store(y + p * row, low_bytes(bytes) ^ flip);
      }
      return;
    }
    with_constant<0, 1>(scales.rescaling.activation.slope != 1, [&](auto leaks) ONNXSHIFT_LAMBDA {
      each_vector(static_cast<uint8_t*>(y_), [&](uint8_t* to, Vec<float> steps, int left) ONNXSHIFT_LAMBDA {
        store_bytes(to, round_output<decltype(leaks)::value>(steps, scales.rescaling), flip, left);
      });
    });
  }

  const QuantizedConvProblem& problem_;
  const DeformProblem& geometry_;
  const IntegerPlan& plan_;
  void* y_;
  Runtime& runtime_;
  Scratch shared_;
  const ChannelScales scales_;
  const int64_t row_bytes_;
  int* const starts_;  // of each filter's sum, which take the samples' zero point out of it
  std::optional<ByteSampler> sampler_;
};

}  // namespace

QuantizedConvKernel::QuantizedConvKernel(const Attributes& attributes, bool deformable)
    : attributes_(attributes, deformable), dot_product_(has_dot_product()) {}

void QuantizedConvKernel::run(const Inputs& inputs, Runtime& runtime) {
  const QuantizedConvProblem problem = attributes_.problem(inputs);
  void* y = runtime.allocate_output(attributes_.output_shape(inputs));
  if (problem.geometry.batch == 0) return;
  const auto plan = plan_.get(IntegerPlan::source(problem.geometry, dot_product_), [&] {
    return std::make_shared<IntegerPlan>(problem.geometry, dot_product_, runtime);
  });
  Convolution(problem, *plan, y, runtime).run();
}

ONNXSHIFT_TARGET_END
