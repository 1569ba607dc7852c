// Runs kernels with no ONNX Runtime: `driver TARGET [--fail-allocations] < jobs > results`.
// With no argument, it lists the targets.
#include <iostream>

#include "run.h"

using namespace onnxshift;
using namespace onnxshift::testing;

namespace {

Array answer(const std::vector<Op>& ops, const Job& job, bool fail_allocations) {
  constexpr int kThreads = 3;
  const Op op = find_op(ops, job);
  const Array result = run_twice(op, *op.make_kernel(job.lookup()), job, kThreads);
  for (int64_t failing = 0; fail_allocations; ++failing) {
    // A new kernel, since the first run packs weights.
    const std::unique_ptr<Kernel> kernel = op.make_kernel(job.lookup());
    if (!run_out_of_memory(op, *kernel, job, failing)) break;
    require_same(job, result, run(op, *kernel, job, {}));
  }
  return result;
}

}  // namespace

int main(int count, char** arguments) {
  std::ios::sync_with_stdio(false);
  for (const Isa& target : targets()) {
    if (count == 1) std::cout << target.name << '\n';
    if (count == 1 || target.name != std::string(arguments[1])) continue;
    const std::vector<Op> ops = target.ops();
    while (const std::optional<Job> job = read_job(std::cin)) {
      try {
        const Array result = answer(ops, *job, count > 2);
        write_array(std::cout << "array ", result);
      } catch (const Error& error) {
        std::cout << "error " << error.what() << '\n';
      }
      std::cout.flush();  // so that the last result tells which job crashed
    }
    return 0;
  }
  if (count > 1) fault("there is no target " + to_text(arguments[1]));
}
