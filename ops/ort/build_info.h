// Tells a caller what this library holds.
#pragma once

#include <string>

namespace onnxshift::ort {

// A JSON object: the instruction sets, the CUDA build and the table of ops.
std::string describe_build();

}  // namespace onnxshift::ort
