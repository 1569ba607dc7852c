// What the driver and the fuzzer need from the kernels under test. One source file for each kind of
// target defines `targets` and `make_host`; cpu_target.cc is the one for the CPU kernels.
#pragma once

#include <memory>
#include <string>

#include "core/op.h"
#include "simd/isa.h"

namespace onnxshift::testing {

// Things that must never change a result.
struct Conditions {
  int threads = 1;
  // Tasks run last to first, buffers begin at a guard page, and fresh memory holds large numbers.
  // Otherwise they end at one, and it holds NaN.
  bool reversed = false;
  int64_t failing_allocation = -1;  // which one throws std::bad_alloc, counting the output
};

// The runtime of one run.
class Host : public Runtime {
 public:
  // A copy of an input where kernels can read it. The host owns it.
  virtual const void* upload(const std::string& bytes) = 0;
  // The bytes of a buffer from `allocate`, once the kernel has finished.
  virtual std::string download(const void* buffer, size_t bytes) = 0;

  // Defined in run.cc, on top of `allocate`.
  void* allocate_output(const Shape& shape) final;
  DType dtype = DType::kFloat32;
  Shape output_shape;
  void* output = nullptr;
};

// Named lists of ops.
std::vector<Isa> targets();
std::unique_ptr<Host> make_host(const Conditions& conditions);

// Ends the process: no kernel can catch it, and a fuzzer saves its input.
[[noreturn]] void fault(const std::string& message);

}  // namespace onnxshift::testing
