// What an op offers to a host, and what a host offers to an op. Neither side knows the other's types.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/attributes.h"
#include "core/tensor.h"
#include "core/trial.h"

namespace onnxshift {

// Where a GPU kernel queues its work.
struct Queue {
  void* stream = nullptr;
  bool use_tf32 = false;  // whether float32 products may be rounded for the tensor cores
};

// The host's services during one run. For a GPU kernel, all memory is on the device, and releasing
// scratch is ordered after the work that is already in the queue.
class Runtime {
 public:
  virtual ~Runtime() = default;
  virtual void* allocate_output(const Shape& shape) = 0;
  // Scratch is 64-byte aligned, and any thread may ask for it. A failure throws.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* scratch) noexcept = 0;
  // Runs task(0) to task(count - 1) in any order, on any threads. A task does not throw.
  virtual void run_tasks(int64_t count, const std::function<void(int64_t)>& task) = 0;
  virtual Queue queue() const { return {}; }
};

// One node. Several threads may run it at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  // A host may call this once, before any run, with only the constant inputs present. `runtime` outlives
  // the kernel and has no output. Whatever the kernel queues is complete before its first run.
  virtual void load(const Inputs& /*constants*/, Runtime& /*runtime*/) {}
  virtual void run(const Inputs& inputs, Runtime& runtime) = 0;
};

// The type of an input or of the output: a fixed one, or by default the op's type T.
struct Type {
  constexpr Type() = default;
  constexpr Type(DType dtype) : fixed(dtype) {}
  DType given(DType t) const { return fixed.value_or(t); }

  std::optional<DType> fixed = std::nullopt;
};

// A row of op_table.cc.
struct Op {
  struct Input {
    const char* name;
    Type type;
    bool required = true;
  };

  size_t required_inputs() const;
  // Each input with its type and nothing else. Throws if T may not be `dtype`.
  Inputs absent_inputs(DType dtype) const;

  const char* domain;
  const char* name;
  std::vector<DType> types;   // what T may be
  std::vector<Input> inputs;  // the required ones first
  Type output;
  size_t batch_input;  // the input whose first axis is the output's first axis
  // Takes and gives kUnknown dimensions, and throws where it cannot tell the rank.
  Shape (*output_shape)(const Attributes&, const Inputs&);
  std::unique_ptr<Kernel> (*make_kernel)(const Attributes&);  // for the target whose table this is
  std::vector<Trial> (*trials)();                             // in the GPU's table only
  bool has_cuda_kernel;
  bool tunable = false;  // whether it also exists in the session domain, for float32 on the CPU
};

const Op& find_op(const std::vector<Op>& ops, std::string_view domain, std::string_view name);

// The ops that the CPU runs, and those that a GPU runs.
std::vector<Op> with_tuned_variants(const std::vector<Op>& table);
std::vector<Op> with_cuda_kernels(const std::vector<Op>& table);

// An Op's functions, for a class of attributes or a kernel whose constructor also takes `Options`.
template <class Parsed, auto... Options>
Shape infer(const Attributes& attributes, const Inputs& inputs) {
  return Parsed(attributes, Options...).output_shape(inputs);
}

template <class Made, auto... Options>
std::unique_ptr<Kernel> make(const Attributes& attributes) {
  return std::make_unique<Made>(attributes, Options...);
}

template <class Made, auto... Options>
std::vector<Trial> trials_of() {
  return Made::trials(Options...);
}

}  // namespace onnxshift
