#include "deform_conv/plan.h"

#include <algorithm>

#include "deform_conv/sampling.h"
#include "simd/gemm.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

// A pass is deep enough to hide the loads and stores of its sums, and no deeper, to stay in cache.
constexpr int kWideDepth = kVectorBytes == 64 ? 576 : 288, kThinDepth = 144;
constexpr int kThinFilters = 48;  // in a span, so that its sums stay in the first-level cache

// The method for samples that are blended along the channels.
Method blending_method(const DeformProblem& problem, int lanes) {
  const int64_t channels = problem.channels / problem.group, filters = problem.filters / problem.group;
  if (channels == 1 && filters == 1) return Method::kDepthwise;
  const bool fills_vectors = 4 * filters >= 3 * round_up(filters, lanes);
  return fills_vectors && (problem.group == 1 || channels >= 8) ? Method::kWide : Method::kThin;
}

// Whether each channel stays a plane of its own, and is gathered along the pixels. That costs more a sample
// than a blend, unless few channels share an offset, but a channels-first layer then needs no transpose.
bool is_planar(const DeformProblem& problem, int lanes) {
  if (!problem.offset) return false;
  const int64_t sharing = problem.channels / problem.offset_group;
  if (sharing <= 2) return true;
  if (problem.x_layout.block > 1 || problem.y_layout.block > 1) return false;
  // Measured cycles for one output pixel, apart from the multiplies.
  constexpr double kGather = 1.4, kCopy = 0.3, kBlend = 2.25, kTranspose = 4, kThinLoss = 0.06;
  const double corner_rows = problem.taps << (problem.rank - 1),
               vectors = problem.offset_group * ceil_div(sharing, lanes);
  const double inputs = 1.0 * problem.axes[0].stride * problem.axes[1].stride * problem.axes[2].stride;
  const bool thin = blending_method(problem, lanes) == Method::kThin;
  const double results = thin ? problem.taps * vectors : 1.0 * problem.filters / lanes;
  // The thin method multiplies a little more slowly than the wide one.
  const double loss = thin ? 0 : kThinLoss * problem.taps * problem.filters / problem.group / lanes;
  return problem.channels * (corner_rows * kGather + inputs * kCopy + loss) <
         vectors * (corner_rows * kBlend + inputs * kTranspose) + results * kTranspose;
}

}  // namespace

Plan::Plan(const DeformProblem& problem, int lanes) {
  const bool planar = is_planar(problem, lanes);
  method = planar ? Method::kThin : blending_method(problem, lanes);
  const int deepest = method == Method::kThin ? kThinDepth : kWideDepth;
  const int vectors = std::clamp(deepest / (std::min(problem.taps, kStepTaps) * lanes), 1, kWidestSlice);
  cut_channels(problem, lanes, planar ? 1 : vectors * lanes);
  cut_filters(problem, lanes);
  group_steps(problem, method == Method::kDepthwise ? 0 : deepest);
  add_terms(problem);
}

WeightSource Plan::source(const DeformProblem& problem) {
  const DeformAxis* axes = problem.axes;
  return {problem.weights,
          problem.filters * (problem.channels / problem.group) * problem.taps * size_of(problem.dtype),
          problem.constant_weights,
          {int64_t(problem.dtype), problem.rank, axes[0].kernel, axes[1].kernel, axes[2].kernel,
           problem.channels, problem.filters, problem.group, problem.offset_group, problem.xy_order,
           is_planar(problem, problem.dtype == DType::kFloat64 ? kLanes<double> : kLanes<float>)}};
}

void Plan::cut_channels(const DeformProblem& problem, int lanes, int widest) {
  const int64_t sharing = problem.channels / problem.offset_group;
  const int64_t grouped = method == Method::kWide ? problem.channels / problem.group : problem.channels;
  for (int64_t channel = 0, before = 0; channel < problem.channels;) {
    const int width = std::min({int64_t{widest}, sharing - channel % sharing, grouped - channel % grouped});
    int pitch = widest == 1 ? 1 : lanes * 16 / kVectorBytes;
    while (pitch < width) pitch += std::min(pitch, lanes);
    slices.push_back({channel, channel / sharing, before, width, pitch});
    channel += width;
    before += pitch;
  }
}

void Plan::cut_filters(const DeformProblem& problem, int lanes) {
  if (method == Method::kDepthwise) {
    for (const Slice& slice : slices)
      spans.push_back({slice.channel, slice.width, slice.before, slice.pitch});
    return;
  }
  // A span is one strip of one group. Thin groups are joined, enough of them to transpose well.
  const int64_t in_group = problem.filters / problem.group;
  const int64_t strip = method == Method::kWide ? kStripVectors * lanes : kThinFilters;
  for (int64_t filter = 0, before = 0; filter < problem.filters;) {
    const int64_t count = method == Method::kWide || in_group >= lanes
                              ? std::min(strip, in_group - filter % in_group)
                              : std::min(round_up(lanes, in_group), problem.filters - filter);
    spans.push_back({filter, count, before, round_up(count, lanes)});
    filter += count;
    before += spans.back().pitch;
  }
}

// Steps that use the same offsets come one after another, so that their positions are computed once.
void Plan::group_steps(const DeformProblem& problem, int deepest) {
  const int chunks = ceil_div(problem.taps, kStepTaps);
  for (size_t begin = 0, end = 0; begin < slices.size(); begin = end) {
    while (end < slices.size() && slices[end].offset_group == slices[begin].offset_group) ++end;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int tap = problem.taps * chunk / chunks, taps = problem.taps * (chunk + 1) / chunks - tap;
      for (size_t slice = begin; slice < end; ++slice) {
        const int added = taps * slices[slice].width;
        if (passes.empty() || passes.back().depth + added > deepest) passes.emplace_back();
        Pass& pass = passes.back();
        pass.steps.push_back({int64_t(slice), tap, taps, pass.depth});
        pass.depth += added;
        depth = std::max(depth, pass.depth);
      }
    }
  }
}

void Plan::add_terms(const DeformProblem& problem) {
  const int64_t channels = problem.channels / problem.group, filters = problem.filters / problem.group;
  for (Pass& pass : passes) {
    const auto add = [&](int64_t span, int64_t filter, int64_t count, int depth_at, int term_depth) {
      pass.terms.push_back({span, filter, count, weight_count, depth_at, term_depth, false, false});
      weight_count += term_depth * weight_pitch(pass.terms.back());
    };
    if (method == Method::kDepthwise) {
      const Step& step = pass.steps.front();
      add(step.slice, spans[step.slice].filter, spans[step.slice].filters, 0, step.taps);
      continue;
    }
    std::vector<int64_t> groups;
    for_each_depth(pass, [&](int64_t channel, int) { groups.push_back(channel / channels); });
    for (int begin = 0, end = 0; begin < pass.depth; begin = end) {
      while (end < pass.depth && groups[end] == groups[begin]) ++end;
      const int64_t low = groups[begin] * filters, high = low + filters;
      auto span = std::partition_point(spans.begin(), spans.end(),
                                       [&](const Span& s) { return s.filter + s.filters <= low; });
      for (; span != spans.end() && span->filter < high; ++span) {
        add(span - spans.begin(), std::max(low, span->filter), std::min(filters, span->filters), begin,
            end - begin);
      }
    }
  }
  std::vector<Term*> latest(spans.size());
  for (Pass& pass : passes) {
    for (Term& term : pass.terms) {
      term.first = !latest[term.span];
      latest[term.span] = &term;
    }
  }
  for (Term* term : latest) term->last = true;
}

template <class Real>
PackedPlan<Real>::PackedPlan(const DeformProblem& problem, Runtime& runtime)
    : Plan(problem, kLanes<Real>), weights(weight_count) {
  const int64_t channels = problem.channels / problem.group, filter_size = channels * problem.taps;
  std::vector<int> tap_place(problem.taps);
  for (int tap = 0; tap < problem.taps; ++tap) tap_place[tap] = describe_tap(problem, tap).in_weights;

  const int64_t grain = 16384 * int64_t(passes.size()) / weight_count;
  parallel_ranges(runtime, passes.size(), grain, [&](int64_t begin, int64_t end, Scratch& scratch) {
    for (const Pass* pass = &passes[begin]; pass != passes.data() + end; ++pass) {
      std::vector<int64_t> sources;  // where each depth lies in a filter
      for_each_depth(*pass, [&](int64_t channel, int tap) {
        if (method == Method::kDepthwise && channel != pass->terms.front().filter) return;
        sources.push_back(channel % channels * problem.taps + tap_place[tap]);
      });
      for (const Term& term : pass->terms) {
        scratch.rewind();
        Real* gathered = scratch.take<Real>(term.filters * term.depth);
        with_stored_type(problem.dtype, [&](auto stored) {
          const auto* filter =
              static_cast<const decltype(stored)*>(problem.weights) + term.filter * filter_size;
          for (int64_t f = 0; f < term.filters; ++f, filter += filter_size) {
            for (int k = 0; k < term.depth; ++k)
              gathered[f * term.depth + k] = widen(filter[sources[term.depth_at + k]]);
          }
        });
        const Tile<Real> packed{weights.data() + term.weights_at, weight_pitch(term), Order::kPixelMajor};
        if (packed.pitch > term.filters) std::fill_n(packed.data, term.depth * packed.pitch, Real{});
        read_tile(gathered, kDTypeOf<Real>, {term.filters, term.depth, 1},
                  {0, 0, term.filters, 0, term.depth}, packed);
      }
    }
  });
}

template struct PackedPlan<float>;
template struct PackedPlan<double>;

ONNXSHIFT_TARGET_END
