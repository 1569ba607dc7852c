// Turns a fuzzer's bytes into jobs: mostly valid, and shaped to reach each path of the kernels.
#pragma once

#include <string_view>

#include "job.h"

namespace onnxshift::testing {

// `count` jobs for one kernel: the same attributes and constant weights, with images of different shapes.
// Each byte is one choice. Past the last, the choices are a fixed sequence.
std::vector<Job> draw_jobs(std::string_view bytes, const std::vector<Op>& ops, int count);

}  // namespace onnxshift::testing
