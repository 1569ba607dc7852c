#include "deform_conv/cpu.h"

#include <algorithm>
#include <limits>

#include "deform_conv/planes.h"
#include "deform_conv/sampler.h"
#include "simd/gemm.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int64_t kFewestTiles = 32;          // where the pixels allow, to keep 16 threads evenly busy
constexpr int64_t kFewestPixels = 48;         // in a tile; with fewer, reading the weights takes over
constexpr int64_t kThinPixels = 64;           // in a tile of the thin method, whose panel is [depth][this]
constexpr int64_t kCachedWeights = 64 << 10;  // more than this many are fetched ahead
constexpr int64_t kCopiedBytes = 4 << 20;     // of small images at a time, so that they are still in cache

// Some spans of some pixels of one image, or of several whole images.
struct Task {
  int64_t image, pixel;
  int pixels;
  int64_t first_span, end_span;
};

template <class Real>
class Convolution {
  static constexpr int L = kLanes<Real>;

 public:
  Convolution(const DeformProblem& problem, const PackedPlan<Real>& plan, void* y, Runtime& runtime)
      : problem_(problem),
        plan_(plan),
        y_(y),
        runtime_(runtime),
        shared_(runtime),
        images_at_once_(std::clamp<int64_t>(
            kCopiedBytes / (BorderedImages<Real>::elements_per_image(problem, plan) * sizeof(Real) + 1), 1,
            problem.batch)),
        images_(problem, plan, images_at_once_, shared_),
        taps_(shared_.take<Tap>(problem.taps)) {
    for (int tap = 0; tap < problem.taps; ++tap) taps_[tap] = describe_tap(problem, tap);
    const int64_t padded_filters = plan.spans.back().before + plan.spans.back().pitch;
    bias_ = shared_.take<Real>(padded_filters);
    std::fill_n(bias_, padded_filters, Real{});
    for (const Span& span : plan.spans) {
      if (problem.bias)
        read_values(problem.bias, problem.dtype, span.filter, span.filters, bias_ + span.before);
      widest_span_ = std::max(widest_span_, span.pitch);
    }
  }

  void run() {
    const int64_t rounds = ceil_div(problem_.batch, images_at_once_),
                  share = ceil_div(problem_.batch, rounds);
    for (int64_t first = 0; first < problem_.batch; first += share) {
      const int64_t count = std::min(share, problem_.batch - first);
      images_.fill(first, count, runtime_);
      run_images(first, count);
    }
  }

 private:
  void run_images(int64_t first_image, int64_t images) const {
    const int64_t pixels = problem_.y_layout.pixels, spans = plan_.spans.size();
    const bool thin = plan_.method == Method::kThin;
    // Tiles begin on a whole vector, unless the image is so small that this would make them uneven.
    const int64_t unit = thin || pixels >= 1024 ? 16 : 1, units = ceil_div(pixels, unit);
    const int64_t wanted = std::clamp<int64_t>(images * pixels / kFewestTiles, kFewestPixels, kTilePixels);
    const int64_t tiles =
        thin ? ceil_div(pixels, kThinPixels)
             : std::max(ceil_div(units, kTilePixels / unit), pixels / round_up(wanted, unit));
    // Small images share a tile, so that the weights are read once for all of them.
    const int64_t most_sharing = std::min<int64_t>((thin ? kThinPixels : wanted) / pixels,
                                                   std::numeric_limits<int>::max() / images_.grid.cells);
    const int64_t stacks = ceil_div(images, std::max<int64_t>(most_sharing, 1)),
                  sharing = ceil_div(images, stacks);
    // Few tiles are cut by filters as well. Within a group that repeats the sampling, which only pays on many
    // cores.
    const bool cuts_finely = problem_.group >= spans || wanted_tasks() >= kFewestTiles;
    const int64_t most_parts = std::min(spans, problem_.filters / (cuts_finely ? 64 : 128));
    int64_t wanted_parts = ceil_div(wanted_tasks(), stacks * tiles);
    // A few channels at a time keep the image rows that neighbouring tiles share in cache.
    if (plan_.method == Method::kDepthwise)
      wanted_parts = std::max(wanted_parts, std::min<int64_t>(problem_.filters / 128, 64));
    const int64_t parts = std::max<int64_t>(std::min(most_parts, wanted_parts), 1);

    parallel_for(runtime_, ceil_div(images, sharing) * tiles * parts, [&](int64_t index, Scratch& scratch) {
      const int64_t tile = index % tiles, part = index / tiles % parts;
      const auto edge = [&](int64_t at) {
        return std::min(pixels,
                        thin ? at * kThinPixels : (units / tiles * at + std::min(at, units % tiles)) * unit);
      };
      const int64_t image = index / tiles / parts * sharing, count = std::min(sharing, images - image);
      run_task({first_image + image, edge(tile), int(count * (edge(tile + 1) - edge(tile))),
                spans * part / parts, spans * (part + 1) / parts},
               scratch);
    });
  }

  void run_task(const Task& task, Scratch& scratch) const {
    Sampler<Real> sampler(problem_, images_.grid, taps_, task.image, task.pixel, task.pixels, scratch);
    const bool thin = plan_.method == Method::kThin;
    const int64_t tile = thin ? kThinPixels : kTilePixels, pitch = round_up(plan_.depth, L) + L;
    Real* const panel = scratch.take<Real>(tile * pitch);
    Real* const staging = thin ? scratch.take<Real>(tile * pitch) : nullptr;
    if (thin && task.pixels % L) std::fill_n(panel, tile * plan_.depth, Real{});
    const int64_t base = plan_.spans[task.first_span].before;
    const Span& last_span = plan_.spans[task.end_span - 1];
    Real* const kept_sums = scratch.take<Real>(tile * (last_span.before + last_span.pitch - base));
    Real* const passing_sums = scratch.take<Real>(tile * widest_span_);
    const auto is_ours = [&](const Term& term) {
      return term.span >= task.first_span && term.span < task.end_span;
    };

    Lookahead lookahead;

    for (const Pass& pass : plan_.passes) {
      if (std::none_of(pass.terms.begin(), pass.terms.end(), is_ours)) continue;
      for (const Step& step : pass.steps) {
        const Slice& slice = plan_.slices[step.slice];
        const Real* image = images_.data(task.image, slice);
        sampler.locate_taps(step, slice);
        if (plan_.method == Method::kWide) sampler.blend(image, slice, panel + step.depth_at, pitch);
        if (thin)
          sample_thin(sampler, image, slice, step, task.pixels, staging, panel + step.depth_at * tile);
      }
      if (plan_.method != Method::kDepthwise) queue_next(pass, sampler, task.image, lookahead);
      for (const Term& term : pass.terms) {
        if (!is_ours(term)) continue;
        const Span& span = plan_.spans[term.span];
        // Sums that one term both starts and finishes reuse a buffer that is already in cache.
        Real* const sums = term.first && term.last ? passing_sums : kept_sums + tile * (span.before - base);
        const Real *weights = plan_.weights.data() + term.weights_at,
                   *start = term.first ? bias_ + span.before : sums;
        const int64_t start_pitch = term.first ? 0 : span.pitch;
        const Region region{task.image, span.filter, span.filters, task.pixel, task.pixels};
        if (term.last) lookahead.add(y_, problem_.dtype, problem_.y_layout, region);
        const int64_t bytes = term.depth * span.pitch * sizeof(Real);
        if (plan_.weight_count > kCachedWeights) lookahead.add(weights, bytes, bytes);
        if (thin) {
          multiply_thin(term, span, panel, task.pixels, sums, lookahead);
        } else if (plan_.method == Method::kWide) {
          multiply<Real>({task.pixels, int(span.pitch / L), term.depth, panel + term.depth_at, pitch, 1,
                          weights, span.pitch, start, start_pitch, sums, span.pitch},
                         lookahead);
        } else {
          const Slice& slice = plan_.slices[term.span];
          sampler.blend_weighted(images_.data(task.image, slice), slice, weights, start, start_pitch, sums);
        }
        if (!term.last) continue;
        for_each_image<Real>(
            problem_.y_layout, region,
            {sums, thin ? tile : span.pitch, thin ? Order::kChannelMajor : Order::kPixelMajor},
            [&](const Region& part, const Tile<Real>& from) {
              write_tile(y_, problem_.dtype, problem_.y_layout, part, from, problem_.activation);
            });
      }
    }
  }

  // After a tile's last pass comes the first pass of the next tile, most often on the same thread.
  void queue_next(const Pass& pass, const Sampler<Real>& sampler, int64_t image, Lookahead& lookahead) const {
    const bool is_last = &pass == &plan_.passes.back();
    lookahead.clear();
    for (const Step& step : (is_last ? plan_.passes.front() : (&pass)[1]).steps) {
      const Slice& slice = plan_.slices[step.slice];
      sampler.queue(step, slice, images_.data(image, slice), is_last, lookahead);
    }
  }

  // Writes [channel][tap][pixel].
  static void sample_thin(const Sampler<Real>& sampler, const Real* image, const Slice& slice,
                          const Step& step, int pixels, Real* staging, Real* to) {
    if (slice.pitch == 1) return sampler.gather(image, to, kThinPixels);
    const int64_t pitch = round_up(step.taps * slice.width, L) + L;
    sampler.blend(image, slice, staging, pitch);
    for (int tap = 0; tap < step.taps; ++tap) {
      read_tile<Real>(staging + tap * slice.width, kDTypeOf<Real>, {pitch, pixels, pitch},
                      {0, 0, slice.width, 0, pixels},
                      {to + tap * kThinPixels, step.taps * kThinPixels, Order::kChannelMajor});
    }
  }

  // The weights are the scalars here, and the samples are the vectors.
  void multiply_thin(const Term& term, const Span& span, const Real* panel, int pixels, Real* sums,
                     Lookahead& lookahead) const {
    for (int64_t f = 0; term.first && f < span.filters; ++f) {
      std::fill_n(sums + f * kThinPixels, kThinPixels, bias_[span.before + f]);
    }
    for (int p = 0; p < pixels; p += kStripWidth<Real>) {
      Real* const strip = sums + (term.filter - span.filter) * kThinPixels + p;
      multiply<Real>(
          {int(term.filters), int(ceil_div(std::min(pixels - p, kStripWidth<Real>), L)), term.depth,
           plan_.weights.data() + term.weights_at, 1, term.filters, panel + term.depth_at * kThinPixels + p,
           kThinPixels, strip, kThinPixels, strip, kThinPixels},
          lookahead);
    }
  }

  const DeformProblem& problem_;
  const PackedPlan<Real>& plan_;
  void* y_;
  Runtime& runtime_;
  Scratch shared_;
  const int64_t images_at_once_;
  BorderedImages<Real> images_;
  Tap* taps_;
  Real* bias_;  // in the spans' padded order
  int64_t widest_span_ = 0;
};

}  // namespace

void DeformRunner::run(const DeformProblem& problem, void* y, Runtime& runtime) {
  if (problem.batch == 0) return;
  if (suits_planes(problem)) return convolve_planes(problem, static_cast<float*>(y), runtime);
  with_stored_type(problem.dtype, [&](auto stored) {
    using Real = RealOf<decltype(stored)>;
    const auto plan = plan_.get(Plan::source(problem),
                                [&] { return std::make_shared<PackedPlan<Real>>(problem, runtime); });
    Convolution<Real>(problem, static_cast<const PackedPlan<Real>&>(*plan), y, runtime).run();
  });
}

ONNXSHIFT_TARGET_END
