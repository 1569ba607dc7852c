// The runtime unloads the library with the options that registered it, while sessions may still use it.
#pragma once

namespace onnxshift::ort {

// Keeps the library in memory until the process ends.
void stay_loaded();

}  // namespace onnxshift::ort
