#include "gpu/self_check.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <mutex>
#include <random>
#include <tuple>

#include "core/scratch.h"
#include "gpu/device.h"

namespace onnxshift::gpu {
namespace {

using Bytes = std::vector<char>;
using Values = std::vector<double>;

Bytes stored_as(DType dtype, const Values& values) {
  Bytes bytes(values.size() * size_of(dtype));
  with_any_type(dtype, [&](auto stored) {
    for (size_t index = 0; index < values.size(); ++index) {
      if constexpr (std::is_same_v<decltype(stored), Half>) {
        stored = to_half(float(values[index]));
      } else {
        stored = decltype(stored)(values[index]);
      }
      std::memcpy(&bytes[index * sizeof stored], &stored, sizeof stored);
    }
  });
  return bytes;
}

Values values_of(DType dtype, const Bytes& bytes) {
  Values values(bytes.size() / size_of(dtype));
  with_any_type(dtype, [&](auto stored) {
    for (size_t index = 0; index < values.size(); ++index) {
      std::memcpy(&stored, &bytes[index * sizeof stored], sizeof stored);
      if constexpr (std::is_same_v<decltype(stored), Half>) {
        values[index] = widen(stored);
      } else {
        values[index] = double(stored);
      }
    }
  });
  return values;
}

// Every type holds the random values exactly, so the two kernels sample at the same positions.
Bytes draw(const Trial::Input& input, DType dtype, std::minstd_rand& random) {
  Values values = input.first_values;
  for (int64_t left = checked_product(input.shape) - int64_t(values.size()); left > 0; --left) {
    const double whole = double(random() % 128);
    values.push_back(is_floating(dtype) ? whole / 64 - 1 : whole);
  }
  return stored_as(dtype, values);
}

class HostMemory final : public Runtime {
 public:
  void* allocate_output(const Shape&) override { fail("there is no output"); }
  void* allocate(size_t bytes) override { return buffers_.emplace_back(int64_t(bytes)).data(); }
  void release(void*) noexcept override {}
  void run_tasks(int64_t count, const std::function<void(int64_t)>& task) override {
    for (int64_t index = 0; index < count; ++index) task(index);
  }

 private:
  std::vector<AlignedArray<char>> buffers_;
};

// Runs one trial in the memory that `lender` has. `copy` moves bytes to it and back.
class TrialRun final : public Runtime {
 public:
  using Copy = void (*)(void* to, const void* from, size_t bytes, const Queue& queue);

  TrialRun(Runtime& lender, Copy copy, bool use_tf32 = false)
      : lender_(lender), tensors_(lender), copy_(copy), queue_{lender.queue().stream, use_tf32} {}

  Values result(const Op& op, DType dtype, const Trial& trial) {
    std::minstd_rand random;
    Inputs inputs = op.absent_inputs(dtype);
    std::list<Bytes> drawn;
    for (size_t index = 0; index < trial.inputs.size(); ++index) {
      Tensor& input = inputs.at(index);
      input.shape = trial.inputs[index].shape;
      const Bytes& bytes = drawn.emplace_back(draw(trial.inputs[index], input.dtype, random));
      input.data = stays_on_host(input.dtype) ? bytes.data() : place(bytes);
    }
    output_type_ = op.output.given(dtype);
    op.make_kernel(Attributes(op.domain, Attributes::in(trial.attributes)))->run(inputs, *this);
    copy_(output_bytes_.data(), output_, output_bytes_.size(), queue_);
    return values_of(output_type_, output_bytes_);
  }

  // It begins as NaN, or else a kernel that writes nothing could pass on the last trial's output.
  void* allocate_output(const Shape& shape) override {
    output_bytes_.assign(checked_product(shape) * size_of(output_type_), char(0xff));
    return output_ = place(output_bytes_);
  }
  void* allocate(size_t bytes) override { return tensors_.take_bytes(bytes, 1); }
  // Kept to the end: kernels are still queued, and another thread's session may share the lender's arena.
  void release(void*) noexcept override {}
  void run_tasks(int64_t count, const std::function<void(int64_t)>& task) override {
    lender_.run_tasks(count, task);
  }
  Queue queue() const override { return queue_; }

 private:
  void* place(const Bytes& bytes) {
    void* placed = allocate(bytes.size());
    copy_(placed, bytes.data(), bytes.size(), queue_);
    return placed;
  }

  Runtime& lender_;
  Scratch tensors_;
  Copy copy_;
  Queue queue_;
  DType output_type_ = DType::kFloat32;
  Bytes output_bytes_;
  void* output_ = nullptr;
};

void copy_on_host(void* to, const void* from, size_t bytes, const Queue&) { std::memcpy(to, from, bytes); }

// Of the largest output. It is far above rounding, and far below what one wrong lane or index does.
double tolerance(DType dtype, bool use_tf32) {
  return dtype == DType::kFloat64 ? 1e-10 : dtype == DType::kFloat32 && !use_tf32 ? 1e-4 : 1e-2;
}

// Each of these two returns what is wrong, or an empty string.
std::string compare(const Values& got, const Values& expected, double relative_tolerance) {
  double largest = 0;
  for (double value : expected) largest = std::fmax(largest, std::abs(value));
  for (size_t index = 0; index < expected.size(); ++index) {
    const double found = got.at(index), wanted = expected[index];
    if (std::isnan(wanted) ? std::isnan(found) : std::abs(found - wanted) <= relative_tolerance * largest)
      continue;
    return "element " + to_text(index) + " is " + to_text(found) + " where the CPU gives " + to_text(wanted);
  }
  return "";
}

std::string find_disagreement(const Op& op, const Op& cpu_op, DType dtype, Runtime& runtime) {
  for (const Trial& trial : op.trials()) {
    HostMemory host;
    const Values expected = TrialRun(host, copy_on_host).result(cpu_op, dtype, trial);
    // Only a run learns whether the provider allows TF32, so float32 is tried both ways.
    for (bool use_tf32 : {false, true}) {
      if (use_tf32 && dtype != DType::kFloat32) continue;
      const Values got = TrialRun(runtime, copy_and_finish, use_tf32).result(op, dtype, trial);
      const std::string wrong = compare(got, expected, tolerance(op.output.given(dtype), use_tf32));
      if (wrong.empty()) continue;
      return "for an input of shape " + to_text(trial.inputs[0].shape) + (use_tf32 ? " in TF32, " : ", ") +
             wrong;
    }
  }
  return "";
}

}  // namespace

void self_check(const Op& op, DType dtype, const std::vector<Op>& cpu_ops, int device, Runtime& runtime) {
  static std::mutex mutex;
  // A wrong result is remembered, so that no kernel passes by luck later. A lack of memory is not.
  static std::map<std::tuple<int, std::string, DType>, std::string> disagreements;
  std::string cause;
  try {
    use_device(device);
    const std::lock_guard lock(mutex);
    const std::tuple key(device, to_text(op.name), dtype);
    if (!disagreements.count(key)) {
      disagreements.emplace(key, find_disagreement(op, find_op(cpu_ops, op.domain, op.name), dtype, runtime));
    }
    cause = disagreements.at(key);
  } catch (const std::exception& error) {
    cause = error.what();
  }
  require(cause.empty(), "the ", name_of(dtype), " kernel failed its self-check on the GPU (device ", device,
          "): ", cause);
}

}  // namespace onnxshift::gpu
