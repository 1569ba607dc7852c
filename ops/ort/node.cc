#include "ort/node.h"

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

void* data_of(const OrtValue* value) {
  void* data = nullptr;
  check(GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  return data;
}

class SessionRuntime final : public Runtime {
 public:
  SessionRuntime(OrtKernelContext* context, OrtAllocator* allocator)
      : context_(context), allocator_(allocator) {}

  void* allocate_output(const Shape& shape) override {
    checked_product(shape);
    OrtValue* output = nullptr;
    check(KernelContext_GetOutput(context_, 0, shape.data(), shape.size(), &output));
    require(output, "could not allocate an output of shape ", shape);
    return data_of(output);
  }

  void* allocate(size_t bytes) override {
    void* scratch = nullptr;
    check(AllocatorAlloc(allocator_, bytes, &scratch));
    require(scratch, "could not allocate ", bytes, " bytes of scratch");
    return scratch;
  }

  void release(void* scratch) noexcept override { succeeded(AllocatorFree(allocator_, scratch)); }

  void run_tasks(int64_t count, const std::function<void(int64_t)>& task) override {
    using Task = std::function<void(int64_t)>;
    void (*const call)(void*, size_t) = [](void* state, size_t index) {
      (*static_cast<Task*>(state))(index);
    };
    if (count > 0) check(KernelContext_ParallelFor(context_, call, count, 0, const_cast<Task*>(&task)));
  }

 private:
  OrtKernelContext* context_;
  OrtAllocator* allocator_;
};

}  // namespace

Node::Node(const Op& op, DType dtype, const OrtKernelInfo* info)
    : blank_inputs_(op.inputs, Tensor{nullptr, dtype}),
      kernel_(op.make_kernel(Attributes([info](const char* name) { return find_attribute(info, name); }))) {
  OrtAllocator* allocator = nullptr;
  check(KernelInfoGetAllocator(info, OrtMemTypeDefault, &allocator));
  allocator_.reset(allocator);
  for (size_t index = 0; index < op.required_inputs; ++index) {
    int constant = 0;
    const OrtValue* value = nullptr;
    check(KernelInfoGetConstantInput_tensor(info, index, &constant, &value));
    blank_inputs_[index].constant = constant;
  }
}

void Node::run(OrtKernelContext* context) {
  Inputs inputs = blank_inputs_;
  size_t given = 0;
  check(KernelContext_GetInputCount(context, &given));
  for (size_t index = 0; index < given && index < inputs.size(); ++index) {
    const OrtValue* value = nullptr;
    check(KernelContext_GetInput(context, index, &value));
    if (!value) continue;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    check(GetTensorTypeAndShape(value, &info));
    inputs[index].shape = dimensions(Owned<OrtTensorTypeAndShapeInfo>(info).get());
    inputs[index].data = data_of(value);
  }
  SessionRuntime runtime(context, allocator_.get());
  kernel_->run(inputs, runtime);
}

}  // namespace onnxshift::ort
