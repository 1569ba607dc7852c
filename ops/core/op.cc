#include "core/op.h"

#include <algorithm>
#include <iterator>

namespace onnxshift {

size_t Op::required_inputs() const {
  return std::count_if(inputs.begin(), inputs.end(), [](const Input& input) { return input.required; });
}

Inputs Op::absent_inputs(DType dtype) const {
  require(std::count(types.begin(), types.end(), dtype), "there is no kernel for ", name_of(dtype));
  Inputs absent;
  for (const Input& input : inputs) absent.push_back({nullptr, input.type.given(dtype)});
  return absent;
}

const Op& find_op(const std::vector<Op>& ops, std::string_view domain, std::string_view name) {
  for (const Op& op : ops) {
    if (op.domain == domain && op.name == name) return op;
  }
  fail("there is no op ", std::string(name), " in ", std::string(domain));
}

std::vector<Op> with_tuned_variants(const std::vector<Op>& table) {
  std::vector<Op> ops = table;
  for (const Op& op : table) {
    if (!op.tunable) continue;
    Op& variant = ops.emplace_back(op);
    variant.domain = kSessionDomain;
    variant.types = {DType::kFloat32};
    variant.has_cuda_kernel = variant.tunable = false;
  }
  return ops;
}

std::vector<Op> with_cuda_kernels(const std::vector<Op>& table) {
  std::vector<Op> ops;
  std::copy_if(table.begin(), table.end(), std::back_inserter(ops),
               [](const Op& op) { return op.has_cuda_kernel; });
  return ops;
}

}  // namespace onnxshift
