// How the CPU cuts an integer convolution into matrix products, with the weights packed to match.
//
// A row of the panel holds an output pixel's samples, as [offset group][tap][width] bytes. Integer sums are
// exact, so a zero weight hides any byte. That lets thin groups share a vector, and rows hold padding.
#pragma once

#include <vector>

#include "core/scratch.h"
#include "core/weight_cache.h"
#include "quantized/problem.h"

ONNXSHIFT_TARGET_BEGIN

// Bytes of a row of the panel. Both numbers are multiples of 4.
struct Run {
  int64_t start, bytes;
};

// One group, or several thin ones: filters that read the same runs.
struct Section {
  std::vector<Run> runs;
  int depth = 0;  // their bytes
};

// Filters of one section that share a register tile. Their weights are [depth][vectors], in 32-bit words.
struct Strip {
  int64_t section, filter, weights_at;
  int filters, vectors;
};

struct IntegerPlan {
  IntegerPlan(const DeformProblem& problem, bool dot_product, Runtime& runtime);
  // Everything that a plan depends on.
  static WeightSource source(const DeformProblem& problem, bool dot_product);

  int depths_a_word;  // 4 with the dot product, and else 2
  int64_t width;      // an offset group's channels, padded
  // Each section is then one vector of channels, with a weight in each word, and there is no matrix product.
  bool depthwise;
  std::vector<Section> sections;
  std::vector<Strip> strips;
  int depth = 0;  // of the deepest section
  int64_t words = 0;
  AlignedArray<int32_t> weights;
  std::vector<int32_t> weight_sums;  // of each filter

 private:
  void add_section(const DeformProblem& problem, int64_t first_group, int64_t end_group);
  void pack_depthwise(const DeformProblem& problem, const Strip& strip);
  template <class Weight>
  void pack(const DeformProblem& problem, const Strip& strip, Scratch& scratch);
};

ONNXSHIFT_TARGET_END
