#include "ort/shape_function.h"

#include <atomic>
#include <random>

#include "ort/status.h"

namespace onnxshift::ort {
namespace {

template <class Values>
std::optional<Values> read_as(const OrtOpAttr* attribute, OrtOpAttrType type) {
  constexpr size_t kItem = sizeof(typename Values::value_type);
  Values values(kMaxRank * kMaxKernel, 0);  // the longest valid attribute
  size_t bytes = 0;
  if (!succeeded(ReadOpAttr(attribute, type, values.data(), values.size() * kItem, &bytes)))
    return std::nullopt;
  values.resize(bytes / kItem);
  return values.empty() ? std::nullopt : std::optional(values);
}

std::optional<Attributes::Value> find_attribute(const OrtShapeInferContext* context, const char* name) {
  const OrtOpAttr* attribute = nullptr;
  if (!succeeded(ShapeInferContext_GetAttribute(context, name, &attribute)) || !attribute)
    return std::nullopt;
  if (auto values = read_as<std::vector<int64_t>>(attribute, ORT_OP_ATTR_INTS)) return *values;
  if (auto values = read_as<std::vector<float>>(attribute, ORT_OP_ATTR_FLOATS)) return *values;
  if (auto values = read_as<std::vector<int64_t>>(attribute, ORT_OP_ATTR_INT)) return values->front();
  if (auto values = read_as<std::vector<float>>(attribute, ORT_OP_ATTR_FLOAT)) return values->front();
  if (auto text = read_as<std::string>(attribute, ORT_OP_ATTR_STRING)) return std::string(text->c_str());
  fail("attribute '", name, "' is unreadable");
}

// The runtime takes dimensions with one name to be equal, and folds an unnamed one to -1. The random start
// keeps these names apart from those in a graph that another process saved.
std::string unique_name() {
  static std::atomic<uint64_t> next{uint64_t{std::random_device()()} << 16};
  return "onnxshift_" + std::to_string(next++);
}

}  // namespace

void infer_shape(const Op& op, OrtShapeInferContext* context) {
  size_t given = 0;
  check(ShapeInferContext_GetInputCount(context, &given));
  require(given >= op.required_inputs(), "an input is missing");
  Inputs inputs(op.inputs.size());
  // The runtime calls one entry's function for every type, so only an input tells what T is.
  auto t = ONNXTensorElementDataType(op.types.front());
  std::string batch_name;
  for (size_t index = 0; index < op.required_inputs(); ++index) {
    OrtTensorTypeAndShapeInfo* info = nullptr;  // the context owns it
    check(ShapeInferContext_GetInputTypeShape(context, index, &info));
    require(info, "an input is missing");
    Shape& shape = inputs[index].shape = dimensions(info);
    for (int64_t& size : shape) size = size < 0 ? kUnknown : size;
    if (index == op.batch_input && !shape.empty()) {
      std::vector<const char*> names(shape.size(), "");
      check(GetSymbolicDimensions(info, names.data(), names.size()));
      batch_name = names[0];
    }
    if (!op.inputs[index].type.fixed) check(GetTensorElementType(info, &t));
  }

  const Shape shape = op.output_shape(
      Attributes(op.domain, [context](const char* name) { return find_attribute(context, name); }), inputs);
  std::vector<std::string> names(shape.size());
  std::vector<const char*> pointers;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == kUnknown) names[axis] = axis == 0 && !batch_name.empty() ? batch_name : unique_name();
    pointers.push_back(names[axis].c_str());
  }
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(CreateTensorTypeAndShapeInfo(&info));
  const Owned<OrtTensorTypeAndShapeInfo> owner(info);
  check(SetTensorElementType(info, ONNXTensorElementDataType(op.output.given(DType(t)))));
  check(SetDimensions(info, shape.data(), shape.size()));
  check(SetSymbolicDimensions(info, pointers.data(), pointers.size()));
  check(ShapeInferContext_SetOutputTypeShape(context, 0, info));
}

}  // namespace onnxshift::ort
