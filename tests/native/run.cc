#include "run.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "gpu/device.h"

namespace onnxshift::testing {

void fault(const std::string& message) {
  std::fprintf(stderr, "fault: %s\n", message.c_str());
  std::abort();
}

void* Host::allocate_output(const Shape& shape) {
  if (output) fault("the kernel allocated its output twice");
  output_shape = shape;
  return output = allocate(checked_product(shape) * size_of(dtype));
}

Op find_op(const std::vector<Op>& ops, const Job& job) { return onnxshift::find_op(ops, job.domain, job.op); }

Array run(const Op& op, Kernel& kernel, const Job& job, const Conditions& conditions) {
  const std::unique_ptr<Host> host = make_host(conditions);
  host->dtype = op.output.given(job.dtype);
  Inputs inputs = op.absent_inputs(job.dtype);
  for (size_t index = 0; index < std::min(inputs.size(), job.inputs.size()); ++index) {
    const Array& input = job.inputs[index];
    const DType dtype = inputs[index].dtype;
    const void* data = input.bytes.empty()         ? nullptr
                       : gpu::stays_on_host(dtype) ? input.bytes.data()
                                                   : host->upload(input.bytes);
    inputs[index] = {data, dtype, input.shape, input.constant};
  }
  kernel.run(inputs, *host);
  if (host->output_shape != op.output_shape(job.lookup(), inputs)) {
    fault("the output's shape is not the inferred one: " + describe(job));
  }
  const int64_t bytes = checked_product(host->output_shape) * size_of(host->dtype);
  return {host->output_shape, host->download(host->output, bytes), false, host->dtype};
}

bool run_out_of_memory(const Op& op, Kernel& kernel, const Job& job, int64_t failing_allocation) {
  Array result;
  try {
    result = run(op, kernel, job, {1, false, failing_allocation});
  } catch (const std::bad_alloc&) {
    return true;
  }
  require_same(job, result, run(op, kernel, job, {}));  // or else it swallowed the failure
  return false;
}

Array run_twice(const Op& op, Kernel& kernel, const Job& job, int threads) {
  Array result = run(op, kernel, job, {});
  require_same(job, result, run(op, kernel, job, {threads, true}));
  return result;
}

void require_same(const Job& job, const Array& first, const Array& second) {
  if (first.bytes == second.bytes) return;
  const auto a = values_of(first, job.dtype), b = values_of(second, job.dtype);
  for (size_t index = 0; index < a.size(); ++index) {
    if (std::memcmp(&a[index], &b[index], sizeof(double)) &&
        !(std::isnan(a[index]) && std::isnan(b[index]))) {
      fault("two runs differ at element " + to_text(index) + ", " + to_text(a[index]) + " and " +
            to_text(b[index]) + ": " + describe(job));
    }
  }
}

std::vector<double> values_of(const Array& array, DType dtype) {
  dtype = array.dtype.value_or(dtype);
  std::vector<double> values(array.bytes.size() / size_of(dtype));
  with_any_type(dtype, [&](auto stored) {
    for (size_t index = 0; index < values.size(); ++index) {
      std::memcpy(&stored, array.bytes.data() + index * sizeof stored, sizeof stored);
      if constexpr (std::is_same_v<decltype(stored), Half>) {
        values[index] = widen(stored);
      } else {
        values[index] = double(stored);
      }
    }
  });
  return values;
}

}  // namespace onnxshift::testing
