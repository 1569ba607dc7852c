// BlurUpsample and AliasFreeActivation on a GPU.
#pragma once

#include "resample/problem.h"

namespace onnxshift::gpu {

void run_upsample(const UpsampleProblem& problem, void* y, Runtime& runtime);
void run_alias_free(const AliasFreeProblem& problem, void* y, Runtime& runtime);

struct UpsampleKernel final : ResampleKernel<UpsampleAttributes, run_upsample> {
  using ResampleKernel::ResampleKernel;

  static std::vector<Trial> trials() {
    return {{{{"kernel_shape", Shape{4, 3}}}, {{{2, 3, 7, 9}}, {{3}}, {{3}}}},
            {{{"kernel_shape", Shape{12}}, {"channels_last", int64_t{1}}}, {{{1, 21, 5}}}}};
  }
};

struct AliasFreeKernel final : ResampleKernel<AliasFreeAttributes, run_alias_free> {
  using ResampleKernel::ResampleKernel;

  static std::vector<Trial> trials() {
    return {{{{"up_kernel_shape", Shape{12}}, {"kernel_shape", Shape{12}}}, {{{2, 3, 300}}, {{3}}, {{3}}}}};
  }
};

}  // namespace onnxshift::gpu
