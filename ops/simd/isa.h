// Chooses among the instruction sets that the kernels were compiled for.
#pragma once

#include <vector>

#include "core/op.h"

namespace onnxshift {

struct Isa {
  const char* name;
  std::vector<Op> (*ops)();
};

// Those that this processor runs, slowest first.
std::vector<Isa> available_isas();

// The fastest, or the one that ONNXSHIFT_ISA names. Throws if it names one that is not available.
Isa chosen_isa();

}  // namespace onnxshift
