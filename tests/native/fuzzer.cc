// A libFuzzer target. It stops at a crash, a wrong value, a result that depends on the conditions of the run,
// a valid job that is refused, or an invalid one that is not. The first byte picks the target.
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "draw.h"
#include "oracle.h"
#include "run.h"

using namespace onnxshift;
using namespace onnxshift::testing;

namespace {

int64_t tally[4];  // of each kind of verdict

void compare(const Job& job, const Array& result, const Verdict& expected) {
  if (result.shape != expected.shape) fault("wrong shape " + to_text(result.shape) + ": " + describe(job));
  double largest = 1;
  for (double value : expected.values)
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  const bool single = job.dtype == DType::kFloat32;
  const double tolerance = !is_floating(job.dtype) ? 0
                                                   : largest * (job.dtype == DType::kFloat16 ? 4e-3
                                                                : single                     ? 1e-4
                                                                                             : 1e-11);
  const std::vector<double> values = values_of(result, job.dtype);
  for (size_t index = 0; index < values.size(); ++index) {
    const double got = values[index], wanted = expected.values[index];
    if (std::isfinite(wanted) ? std::abs(got - wanted) <= tolerance : !std::isfinite(got)) continue;
    fault("element " + to_text(index) + " is " + to_text(got) + ", not " + to_text(wanted) + ": " +
          describe(job));
  }
}

void check(const Op& op, std::unique_ptr<Kernel>& kernel, const Job& job, int failing_allocation) {
  if (std::getenv("ONNXSHIFT_FUZZ_VERBOSE")) std::fprintf(stderr, "%s\n", describe(job).c_str());
  const Verdict expected = judge(job);
  ++tally[expected.kind];
  if (expected.kind == Verdict::kTooLarge) return;
  try {
    if (!kernel) kernel = op.make_kernel(job.lookup());
    if (failing_allocation < 12) run_out_of_memory(op, *kernel, job, failing_allocation);
    const Array result = run_twice(op, *kernel, job, 1);
    if (expected.kind == Verdict::kInvalid) fault("an invalid job ran: " + describe(job));
    if (expected.kind == Verdict::kValues) compare(job, result, expected);
  } catch (const Error& error) {
    if (expected.kind == Verdict::kValues) fault("refused (" + to_text(error.what()) + "): " + describe(job));
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  return std::atexit([] {
    std::fprintf(stderr, "jobs: %ld compared, %ld refused, %ld only run, %ld skipped\n", tally[0], tally[1],
                 tally[2], tally[3]);
  });
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::vector<Isa> all = targets();
  if (size < 2) return 0;
  const std::vector<Op> ops = all[data[0] % all.size()].ops();
  const std::string_view choices(reinterpret_cast<const char*>(data + 2), size - 2);
  std::unique_ptr<Kernel> kernel;
  for (const Job& job : draw_jobs(choices, ops, data[1] % 4 ? 1 : 2)) {
    check(find_op(ops, job), kernel, job, data[1] / 4);
  }
  return 0;
}
