// Runs a job's kernel on the caller's tensors and stream, so that benchmarks/gpu can time it in one
// process with its peers. Each function returns null, or else why it failed.
#include <sstream>

#include "gpu/device.h"
#include "run.h"

namespace {

using namespace onnxshift;

// The caller owns the memory. It keeps what a load takes, and may reuse a run's on the same stream.
using Allocate = void* (*)(size_t bytes);

struct Borrowed final : Runtime {
  Allocate take = nullptr;
  void* output = nullptr;
  Queue where;

  void* allocate_output(const Shape&) override { return output; }
  void* allocate(size_t bytes) override {
    void* memory = take(bytes);
    require(memory, "out of memory");
    return memory;
  }
  void release(void*) noexcept override {}
  void run_tasks(int64_t, const std::function<void(int64_t)>&) override { fail("there are no threads"); }
  Queue queue() const override { return where; }
};

struct Layer {
  Borrowed runtime;
  std::unique_ptr<Kernel> kernel;
  Inputs inputs;
};

template <class Body>
const char* reason(Body&& body) {
  static std::string message;
  try {
    return body(), nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

// `tensors` has the inputs on the device, and then the output.
extern "C" const char* layer_open(const char* text, size_t length, void* const* tensors, Allocate allocate,
                                  void* stream, int use_tf32, Layer** opened) {
  return reason([&] {
    std::istringstream in({text, length});
    const testing::Job job = testing::read_job(in).value();
    auto layer = std::make_unique<Layer>();
    const Op op = testing::find_op(gpu::ops(), job);
    Inputs constants = op.absent_inputs(job.dtype);
    for (size_t index = 0; index < job.inputs.size(); ++index) {
      const testing::Array& input = job.inputs[index];
      layer->inputs.push_back({*tensors++, constants[index].dtype, input.shape, input.constant});
      if (input.constant) constants[index] = layer->inputs.back();
    }
    layer->runtime.take = allocate;
    layer->runtime.output = *tensors;
    layer->runtime.where = {stream, use_tf32 != 0};
    layer->kernel = op.make_kernel(job.lookup());
    layer->kernel->load(constants, layer->runtime);
    gpu::finish(layer->runtime.where);
    *opened = layer.release();
  });
}

extern "C" const char* layer_run(Layer* layer, void* stream) {
  layer->runtime.where.stream = stream;
  return reason([&] { layer->kernel->run(layer->inputs, layer->runtime); });
}

extern "C" void layer_close(Layer* layer) { delete layer; }
