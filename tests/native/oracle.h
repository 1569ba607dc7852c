// Each op as plain loops in double, written from docs/ alone. It shares no rule with the kernels, not even
// their validation, so it also tells which jobs they must refuse.
#pragma once

#include "job.h"

namespace onnxshift::testing {

struct Verdict {
  enum Kind {
    kValues,
    kInvalid,
    kUnspecified,  // valid, but the specification leaves the values open
    kTooLarge,     // for these loops
  } kind;
  Shape shape = {};
  std::vector<double> values = {};
};

Verdict judge(const Job& job);

}  // namespace onnxshift::testing
