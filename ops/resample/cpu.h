// BlurUpsample and AliasFreeActivation on the CPU.
#pragma once

#include "resample/problem.h"

ONNXSHIFT_TARGET_BEGIN

// The common channels-first problems, in registers. Returns false, having done nothing, for any other.
bool upsample_in_strips(const UpsampleProblem& problem, void* y, Runtime& runtime);
void run_upsample(const UpsampleProblem& problem, void* y, Runtime& runtime);
void run_alias_free(const AliasFreeProblem& problem, void* y, Runtime& runtime);

using UpsampleKernel = ResampleKernel<UpsampleAttributes, run_upsample>;
using AliasFreeKernel = ResampleKernel<AliasFreeAttributes, run_alias_free>;

ONNXSHIFT_TARGET_END
