// DeformConv where every tensor stays channels first. Samples are gathered from the input's own planes, and
// the product writes whole rows of the output, so nothing is copied, transposed or packed. A sample costs
// more than in a blend, so this is for layers that take few samples for what they read or write, such as 1x1
// kernels.
#pragma once

#include "core/op.h"
#include "deform_conv/problem.h"

ONNXSHIFT_TARGET_BEGIN

// Whether this method can run the problem, and is the faster one.
bool suits_planes(const DeformProblem& problem);

void convolve_planes(const DeformProblem& problem, float* y, Runtime& runtime);

ONNXSHIFT_TARGET_END
