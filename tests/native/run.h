// Runs a job on a kernel, and checks what holds for every op. A refusal is thrown as an Error.
#pragma once

#include "host.h"
#include "job.h"

namespace onnxshift::testing {

Op find_op(const std::vector<Op>& ops, const Job& job);

// The shape of the result must be the one that the op infers.
Array run(const Op& op, Kernel& kernel, const Job& job, const Conditions& conditions);

// Whether the run reached its failing allocation. If it did, it must have thrown.
bool run_out_of_memory(const Op& op, Kernel& kernel, const Job& job, int64_t failing_allocation);

// Runs forwards, and then reversed on `threads` threads. The two must agree in every bit, but for a NaN's.
Array run_twice(const Op& op, Kernel& kernel, const Job& job, int threads);

void require_same(const Job& job, const Array& first, const Array& second);

// An array's elements, exactly.
std::vector<double> values_of(const Array& array, DType dtype);

}  // namespace onnxshift::testing
