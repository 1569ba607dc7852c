// What an op offers to a host, and what a host offers to an op. Neither side knows the other's types.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/attributes.h"
#include "core/tensor.h"

namespace onnxshift {

// The host's services during one run.
class Runtime {
 public:
  virtual ~Runtime() = default;
  virtual void* allocate_output(const Shape& shape) = 0;
  // Scratch is 64-byte aligned, and any thread may ask for it. A failure throws.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* scratch) noexcept = 0;
  // Runs task(0) to task(count - 1) in any order, on any threads. A task does not throw.
  virtual void run_tasks(int64_t count, const std::function<void(int64_t)>& task) = 0;
};

// One node. Several threads may run it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Inputs& inputs, Runtime& runtime) = 0;
};

constexpr const char* kDomain = "ai.onnxshift";
// Ops that a CPU session uses in memory. No saved model holds them, so they may change freely.
constexpr const char* kSessionDomain = "ai.onnxshift.session";

struct Op {
  const char* domain;
  const char* name;
  size_t required_inputs, inputs;
  size_t batch_input;  // the input whose first axis is the output's first axis
  // Takes and gives kUnknown dimensions, and throws where it cannot tell the rank.
  Shape (*output_shape)(const Attributes&, const Inputs&);
  std::unique_ptr<Kernel> (*make_kernel)(const Attributes&);
};

}  // namespace onnxshift
