#include "ort/node.h"

#include "ort/session_runtime.h"

namespace onnxshift::ort {
namespace {

// Reads a string or a list: the first call gives its size. Nothing if it is empty or of another type.
template <class Values, class Read>
std::optional<Values> read_sized(Read read, const OrtKernelInfo* info, const char* name) {
  size_t size = 0;
  if (!succeeded(read(info, name, nullptr, &size)) || size == 0) return std::nullopt;
  Values values(size, 0);
  check(read(info, name, values.data(), &size));
  return values;
}

// The API tells an attribute's type only by which reader accepts it.
std::optional<Attributes::Value> find_attribute(const OrtKernelInfo* info, const char* name) {
  const auto ints = [](auto... arguments) { return KernelInfoGetAttributeArray_int64(arguments...); };
  const auto floats = [](auto... arguments) { return KernelInfoGetAttributeArray_float(arguments...); };
  const auto text = [](auto... arguments) { return KernelInfoGetAttribute_string(arguments...); };
  if (int64_t value; succeeded(KernelInfoGetAttribute_int64(info, name, &value))) return value;
  if (float value; succeeded(KernelInfoGetAttribute_float(info, name, &value))) return value;
  if (auto values = read_sized<std::vector<int64_t>>(ints, info, name)) return *values;
  if (auto values = read_sized<std::vector<float>>(floats, info, name)) return *values;
  if (auto value = read_sized<std::string>(text, info, name)) return value->substr(0, value->size() - 1);
  return std::nullopt;
}

}  // namespace

Node::Node(const Op& op, DType dtype, const OrtKernelInfo* info)
    : kernel_(op.make_kernel(
          Attributes(op.domain, [info](const char* name) { return find_attribute(info, name); }))),
      blank_inputs_(op.absent_inputs(dtype)) {
  OrtAllocator* allocator = nullptr;
  check(KernelInfoGetAllocator(info, OrtMemTypeDefault, &allocator));
  allocator_.reset(allocator);
  for (size_t index = 0; index < op.required_inputs(); ++index) {
    blank_inputs_[index].constant = constant_input(info, index);
  }
}

const OrtValue* Node::constant_input(const OrtKernelInfo* info, size_t index) {
  int constant = 0;
  const OrtValue* value = nullptr;
  check(KernelInfoGetConstantInput_tensor(info, index, &constant, &value));
  return constant ? value : nullptr;
}

Inputs Node::inputs(size_t count, const std::function<const OrtValue*(size_t)>& value_at) const {
  Inputs inputs = blank_inputs_;
  for (size_t index = 0; index < count && index < inputs.size(); ++index) {
    const OrtValue* value = value_at(index);
    if (!value) continue;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    check(GetTensorTypeAndShape(value, &info));
    inputs[index].shape = dimensions(Owned<OrtTensorTypeAndShapeInfo>(info).get());
    inputs[index].data = data_of(value);
  }
  return inputs;
}

Inputs Node::inputs(const OrtKernelContext* context) const {
  size_t given = 0;
  check(KernelContext_GetInputCount(context, &given));
  return inputs(given, [context](size_t index) {
    const OrtValue* value = nullptr;
    check(KernelContext_GetInput(context, index, &value));
    return value;
  });
}

void Node::run(OrtKernelContext* context) {
  SessionRuntime runtime(context, allocator_.get());
  kernel_->run(inputs(context), runtime);
}

}  // namespace onnxshift::ort
