#include "quantized/plan.h"

#include <algorithm>
#include <numeric>

#include "deform_conv/sampling.h"
#include "simd/gemm.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int L = kLanes<int>;

// Narrow samples share a vector, so their width divides it.
int64_t padded_width(const DeformProblem& problem) {
  const int64_t channels = problem.channels / problem.offset_group;
  if (!problem.offset || channels > kVectorBytes / 2) return round_up(channels, 4);
  int64_t width = 4;
  while (width < channels) width *= 2;
  return width;
}

}  // namespace

WeightSource IntegerPlan::source(const DeformProblem& problem, bool dot_product) {
  return {problem.weights,
          problem.filters * (problem.channels / problem.group) * problem.taps,
          problem.constant_weights,
          {problem.channels, problem.filters, problem.group, problem.offset_group, problem.axes[1].kernel,
           problem.axes[2].kernel, problem.xy_order, problem.offset != nullptr, dot_product}};
}

IntegerPlan::IntegerPlan(const DeformProblem& problem, bool dot_product, Runtime& runtime)
    : depths_a_word(dot_product ? 4 : 2),
      width(padded_width(problem)),
      depthwise(problem.group == problem.channels && problem.group == problem.filters &&
                (problem.offset_group == 1 || problem.channels / problem.offset_group % L == 0)),
      weight_sums(problem.filters) {
  const int64_t sharing = std::max<int64_t>(L / (problem.filters / problem.group), 1);
  for (int64_t group = 0; group < problem.group; group += sharing)
    add_section(problem, group, std::min(group + sharing, problem.group));
  weights = AlignedArray<int32_t>(words);
  constexpr int64_t kWordsATask = 16 << 10;
  const int64_t count = strips.size(), size = problem.channels / problem.group * problem.taps;
  parallel_ranges(
      runtime, count, count * kWordsATask / words, [&](int64_t begin, int64_t end, Scratch& scratch) {
        for (int64_t s = begin; s < end; ++s, scratch.rewind()) {
          const Strip& strip = strips[s];
          for (int64_t f = strip.filter; f < strip.filter + strip.filters; ++f) {
            const int8_t* filter = static_cast<const int8_t*>(problem.weights) + f * size;
            weight_sums[f] = std::accumulate(filter, filter + size, 0);
          }
          if (depthwise) {
            pack_depthwise(problem, strip);
          } else {
            dot_product ? pack<int8_t>(problem, strip, scratch) : pack<int16_t>(problem, strip, scratch);
          }
        }
      });
}

void IntegerPlan::add_section(const DeformProblem& problem, int64_t first_group, int64_t end_group) {
  const int64_t channels = problem.channels / problem.group, field = problem.channels / problem.offset_group;
  const int64_t first = first_group * channels, end = end_group * channels;
  Section& section = sections.emplace_back();
  for (int64_t g = first / field; g * field < end; ++g) {
    const int64_t low = std::max<int64_t>(first - g * field, 0) / 4 * 4;
    const int64_t high = end >= (g + 1) * field ? width : round_up(end - g * field, 4);
    for (int tap = 0; tap < problem.taps; ++tap) {
      const int64_t start = (g * problem.taps + tap) * width + low;
      if (section.runs.empty() || section.runs.back().start + section.runs.back().bytes != start)
        section.runs.push_back({start, 0});
      section.runs.back().bytes += high - low;
      section.depth += int(high - low);
    }
  }
  depth = std::max(depth, section.depth);

  // The vectors are dealt out evenly, since a narrow tile cannot hide the multiply's latency.
  const int64_t filters = problem.filters / problem.group, end_filter = end_group * filters;
  int64_t filter = first_group * filters, vectors = ceil_div(end_filter - filter, L);
  for (int64_t left = ceil_div(vectors, kStripVectors); left > 0; --left) {
    const int count = int(ceil_div(vectors, left));
    strips.push_back({int64_t(sections.size()) - 1, filter, words,
                      int(std::min<int64_t>(count * L, end_filter - filter)), count});
    words += int64_t{depthwise ? problem.taps : section.depth / depths_a_word} * count * L;
    filter += count * L;
    vectors -= count;
  }
}

void IntegerPlan::pack_depthwise(const DeformProblem& problem, const Strip& strip) {
  const int8_t* from = static_cast<const int8_t*>(problem.weights) + strip.filter * problem.taps;
  int32_t* to = weights.data() + strip.weights_at;
  for (int t = 0; t < problem.taps; ++t) {
    const int tap = describe_tap(problem, t).in_weights;
    for (int f = 0; f < L; ++f) *to++ = f < strip.filters ? from[f * problem.taps + tap] : 0;
  }
}

template <class Weight>
void IntegerPlan::pack(const DeformProblem& problem, const Strip& strip, Scratch& scratch) {
  constexpr int kDepths = 4 / sizeof(Weight);
  const Section& section = sections[strip.section];
  const int64_t field = problem.channels / problem.offset_group;
  // Where each depth would be in a filter over all the channels. Padding is in none.
  int64_t* const places = scratch.take<int64_t>(section.depth);
  int64_t* place = places;
  for (const Run& run : section.runs) {
    for (int64_t at = run.start; at < run.start + run.bytes;) {
      const int64_t sample = at / width, end = std::min(run.start + run.bytes, (sample + 1) * width);
      const int tap = describe_tap(problem, int(sample % problem.taps)).in_weights;
      const int64_t first = sample / problem.taps * field;
      for (int64_t c = at - sample * width; at < end; ++at, ++c)
        *place++ = c < field ? (first + c) * problem.taps + tap : -1;
    }
  }

  const int64_t size = problem.channels / problem.group * problem.taps, pitch = strip.vectors * L;
  const int depths = section.depth, filters = strip.filters;
  const int8_t* from[kStripWidth<int>];
  int64_t first[kStripWidth<int>];
  for (int f = 0; f < filters; ++f) {
    const int64_t filter = strip.filter + f;
    from[f] = static_cast<const int8_t*>(problem.weights) + filter * size;
    first[f] = filter / (problem.filters / problem.group) * size;
  }
  // A few depths at a time, so that the words being written stay in cache.
  constexpr int kBlock = 256;
  for (int block = 0; block < depths; block += kBlock) {
    const int end = std::min(block + kBlock, depths);
    int32_t* const to = weights.data() + strip.weights_at + block / kDepths * pitch;
    std::fill_n(to, (end - block) / kDepths * pitch, 0);
    for (int f = 0; f < filters; ++f) {
      for (int d = block; d < end; d += kDepths) {
        uint32_t word = 0;
        for (int i = 0; i < kDepths; ++i) {
          const uint64_t at = places[d + i] - first[f];
          const std::make_unsigned_t<Weight> weight = at < uint64_t(size) ? from[f][at] : 0;
          word |= uint32_t{weight} << 32 / kDepths * i;
        }
        to[(d - block) / kDepths * pitch + f] = int32_t(word);
      }
    }
  }
}

ONNXSHIFT_TARGET_END
