#include "ort/build_info.h"

#include "gpu/device.h"
#include "simd/isa.h"

namespace onnxshift::ort {
namespace {

std::string json(const char* name) { return '"' + to_text(name) + '"'; }
std::string json(bool flag) { return flag ? "true" : "false"; }
std::string json(DType dtype) { return json(name_of(dtype)); }
std::string json(const Type& type) { return type.fixed ? json(*type.fixed) : json("T"); }
std::string json(const Isa& isa) { return json(isa.name); }
std::string json(const Op::Input& input);
std::string json(const Op& op);

template <class Item>
std::string json(const std::vector<Item>& items) {
  std::string text;
  for (const Item& item : items) text += (text.empty() ? "" : ", ") + json(item);
  return "[" + text + "]";
}

std::string object(std::initializer_list<std::pair<const char*, std::string>> members) {
  std::string text;
  for (const auto& [name, value] : members) text += (text.empty() ? "" : ", ") + json(name) + ": " + value;
  return "{" + text + "}";
}

std::string json(const Op::Input& input) {
  return object({{"name", json(input.name)}, {"type", json(input.type)}, {"required", json(input.required)}});
}

std::string json(const Op& op) {
  return object({{"domain", json(op.domain)},
                 {"name", json(op.name)},
                 {"types", json(op.types)},
                 {"inputs", json(op.inputs)},
                 {"output", json(op.output)},
                 {"cuda", json(op.has_cuda_kernel)}});
}

}  // namespace

std::string describe_build() {
#ifdef ONNXSHIFT_HAS_CUDA
  const std::string cuda = gpu::describe_build();
#else
  const std::string cuda = "null";
#endif
  const Isa isa = chosen_isa();
  return object(
      {{"isa", json(isa)}, {"isas", json(available_isas())}, {"cuda", cuda}, {"ops", json(isa.ops())}});
}

}  // namespace onnxshift::ort
