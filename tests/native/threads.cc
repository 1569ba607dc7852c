// For ThreadSanitizer: `threads ROUNDS`. In each round, eight threads start together on a new kernel, with
// different shapes and more threads of their own. Each result must equal that of a run on one thread.
#include <cstdio>
#include <future>
#include <random>

#include "draw.h"
#include "oracle.h"
#include "run.h"

using namespace onnxshift;
using namespace onnxshift::testing;

int main(int, char** arguments) {
  const std::vector<Op> ops = targets().back().ops();
  std::mt19937 random;
  for (int done = 0; done < std::stoi(arguments[1]);) {
    std::string choices(600, 0);
    for (char& choice : choices) choice = char(random() >> 8);
    choices[0] = char(done % ops.size());
    std::vector<Job> jobs;
    for (Job& job : draw_jobs(choices, ops, 12)) {
      if (jobs.size() < 8 && judge(job).kind == Verdict::kValues) jobs.push_back(std::move(job));
    }
    if (jobs.size() < 8) continue;

    const Op op = find_op(ops, jobs[0]);
    const std::unique_ptr<Kernel> kernel = op.make_kernel(jobs[0].lookup());
    std::promise<void> start;
    std::vector<std::future<Array>> results;
    const std::shared_future<void> started = start.get_future();
    for (const Job& job : jobs) {
      results.push_back(std::async(std::launch::async, [&, started] {
        started.wait();
        return run(op, *kernel, job, {3});
      }));
    }
    start.set_value();
    for (size_t n = 0; n < jobs.size(); ++n) {
      require_same(jobs[n], results[n].get(), run(op, *op.make_kernel(jobs[n].lookup()), jobs[n], {}));
    }
    std::printf("%s\n", op.name);
    ++done;
  }
}
