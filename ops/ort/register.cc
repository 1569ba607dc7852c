// The library's two entry points, and the description of each op that the runtime reads.
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>

#include "gpu/device.h"
#include "ort/build_info.h"
#include "ort/gpu_node.h"
#include "ort/shape_function.h"
#include "ort/stay_loaded.h"
#include "simd/isa.h"

namespace onnxshift::ort {
namespace {

// An execution provider that the library has kernels for.
struct Provider {
  const char* name;
  std::vector<Op> (*ops)();
  Node* (*make_node)(const Op&, DType, const OrtKernelInfo*);
};

template <class Made>
Node* make_node(const Op& op, DType dtype, const OrtKernelInfo* info) {
  return new Made(op, dtype, info);
}

std::vector<Provider> providers() {
  return {
      {"CPUExecutionProvider", chosen_isa().ops, make_node<Node>},
#ifdef ONNXSHIFT_HAS_CUDA
      {"CUDAExecutionProvider", gpu::ops, make_node<GpuNode>},
#endif
  };
}

// One op, for one provider and type.
struct Entry : CustomOp {
  Provider provider;
  Op op;
  DType dtype;

  static const Entry& of(const OrtCustomOp* self) { return *reinterpret_cast<const Entry*>(self); }
  ONNXTensorElementDataType onnx_type(Type type) const {
    return ONNXTensorElementDataType(type.given(dtype));
  }

  Entry(const Provider& where, const Op& described, DType type, bool with_shapes)
      : CustomOp{}, provider(where), op(described), dtype(type) {
    using Self = const OrtCustomOp*;
    version = kApiVersion;
    GetName = [](Self self) { return of(self).op.name; };
    GetExecutionProviderType = [](Self self) { return of(self).provider.name; };
    GetInputTypeCount = [](Self self) { return of(self).op.inputs.size(); };
    GetOutputTypeCount = [](Self) { return size_t{1}; };
    GetInputType = [](Self self, size_t index) { return of(self).onnx_type(of(self).op.inputs[index].type); };
    GetOutputType = [](Self self, size_t) { return of(self).onnx_type(of(self).op.output); };
    GetInputCharacteristic = [](Self self, size_t index) {
      return of(self).op.inputs[index].required ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
    };
    GetOutputCharacteristic = [](Self, size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetInputMemoryType = [](Self self, size_t index) {
      const DType input = of(self).op.inputs[index].type.given(of(self).dtype);
      return gpu::stays_on_host(input) ? OrtMemTypeCPUInput : OrtMemTypeDefault;
    };
    GetStartVersion = GetEndVersion = [](Self) { return 1; };
    CreateKernelV2 = [](Self self, const OrtApi*, const OrtKernelInfo* info, void** node) {
      return guarded([&] {
        try {
          *node = of(self).provider.make_node(of(self).op, of(self).dtype, info);
        } catch (const Error& error) {
          fail(of(self).op.name, ": ", error.what());  // the runtime names the op only for errors in a run
        }
      });
    };
    KernelComputeV2 = [](void* node, OrtKernelContext* context) {
      return guarded([&] { static_cast<Node*>(node)->run(context); });
    };
    KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
    if (!with_shapes) return;
    InferOutputShapeFn = [](Self self, OrtShapeInferContext* context) -> OrtStatus* {
      succeeded(guarded([&] { infer_shape(of(self).op, context); }));
      return nullptr;
    };
  }
};

using Version = std::pair<int, int>;

Version parse_version(const char* text) {
  Version version;
  std::sscanf(text, "%d.%d", &version.first, &version.second);
  return version;
}

struct Registry {
  std::deque<Entry> entries;
  std::map<std::string, OrtCustomOpDomain*> domains;

  explicit Registry(Version runtime) {
    // Up to 1.23, the runtime crashes if an op with a shape function has an omitted input in the middle.
    const bool with_shapes = runtime > Version{1, 23};
    for (const Provider& provider : providers()) {
      for (const Op& op : provider.ops()) {
        OrtCustomOpDomain*& domain = domains[op.domain];
        if (!domain) check(CreateCustomOpDomain(op.domain, &domain));
        for (DType dtype : op.types) {
          const Entry& entry = entries.emplace_back(provider, op, dtype, with_shapes);
          check(CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp*>(&entry)));
        }
      }
    }
  }
};

// A domain that is added twice fails the session, and options cannot be asked for theirs. So they carry
// marks, and an odd number says that they have ours. `onnxshift.register` adds one to options that lost the
// domains but kept the marks. It cannot change a mark instead, because the runtime would log that.
std::string mark(int index) { return "onnxshift.registered." + to_text(index); }

int count_marks(const OrtSessionOptions* options) {
  for (int count = 0;; ++count) {
    int present = 0;
    check(HasSessionConfigEntry(options, mark(count).c_str(), &present));
    if (!present) return count;
  }
}

// A mark holds the address of the options that got it, which tells a clone from its original.
std::string address_of(const OrtSessionOptions* options) {
  return to_text(reinterpret_cast<uintptr_t>(options));
}

bool is_inherited(const OrtSessionOptions* options, int index) {
  char address[32];
  size_t size = sizeof address;
  check(GetSessionConfigEntry(options, mark(index).c_str(), address, &size));
  return address != address_of(options);
}

void register_ops(OrtSessionOptions* options, Version runtime) {
  int marks = count_marks(options);
  const auto add_mark = [&] {
    check(AddSessionConfigEntry(options, mark(marks++).c_str(), address_of(options).c_str()));
  };
  // Before 1.22, a clone loses the domains too.
  if (marks % 2 && runtime < Version{1, 22} && is_inherited(options, marks - 1)) add_mark();
  if (marks % 2) return;
  // Sessions point into it for as long as they live, which can be past the end of main.
  static const Registry& registry = *new Registry(runtime);
  for (const auto& [name, domain] : registry.domains) check(AddCustomOpDomain(options, domain));
  add_mark();
}

}  // namespace
}  // namespace onnxshift::ort

#ifdef _WIN32
#define ONNXSHIFT_EXPORT extern "C" __declspec(dllexport)
#else
#define ONNXSHIFT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

ONNXSHIFT_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                              const onnxshift::ort::ApiBase* base) {
  using namespace onnxshift::ort;
  static const bool supported = [base] {
    const OrtApi* current = base->GetApi(kApiVersion);
    api = current ? current : base->GetApi(1);  // enough to create a status
    return current != nullptr;
  }();
  return guarded([&] {
    onnxshift::require(supported, "onnxshift needs ONNX Runtime 1.20 or newer, got ",
                       base->GetVersionString());
    stay_loaded();
    register_ops(options, parse_version(base->GetVersionString()));
  });
}

// A JSON object that says what was built and chosen, or else the reason why the library cannot run.
ONNXSHIFT_EXPORT const char* OnnxShiftBuildInfo() {
  static const std::string text = []() -> std::string {
    try {
      return onnxshift::ort::describe_build();
    } catch (const std::exception& error) {
      return error.what();
    }
  }();
  return text.c_str();
}
