// A small problem on which a CUDA kernel must agree with the CPU's before it serves a session.
#pragma once

#include <vector>

#include "core/attributes.h"

namespace onnxshift {

struct Trial {
  struct Input {
    Shape shape;
    std::vector<double> first_values = {};  // the others are random, within 1 of zero
  };

  Attributes::Map attributes;
  std::vector<Input> inputs;  // those left off the end are absent
};

}  // namespace onnxshift
