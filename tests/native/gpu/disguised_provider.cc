// Registers the library's CUDA entries, unchanged, with a session that has only the CPU provider. The
// binding gets a copy of the runtime's API in which the CPU answers as a CUDA provider would.
#include <cuda_runtime.h>

#include <algorithm>
#include <string>

#include "ort/api.h"

using namespace onnxshift::ort;

extern "C" OrtStatus* RegisterShippedOps(OrtSessionOptions* options, const ApiBase* base);

// The tests read and write these through ctypes.
extern "C" {
int provider_use_tf32 = 0, provider_fails_launches = 0, provider_constants_elsewhere = 0;
int provider_device = 3;
int launches_at_load = 0, launches_in_runs = 0, scratch_on_stream = 0, memory_off_stream = 0;

void install_card(int multiprocessors, int shared_limit, const char* defect) {
  emulation::device = {90, multiprocessors, shared_limit, emulation::Order::kForward, defect};
}
}

namespace {

constexpr int kSlots = 285;  // in version 20 of the API
void *real[kSlots], *disguised[kSlots];
char session_stream, other_device;

// For each function: its slot, its type, and the runtime's own.
#define X(slot, result, name, ...)                                    \
  struct name##_ {                                                    \
    using Type = result (*)(__VA_ARGS__);                             \
    static Type call() { return reinterpret_cast<Type>(real[slot]); } \
    static void replace(Type with) { disguised[slot] = (void*)with; } \
  };
ONNXSHIFT_ORT_FUNCTIONS(X)
#undef X

void disguise() {
  CustomOpDomain_Add_::replace([](OrtCustomOpDomain* domain, const OrtCustomOp* op) {
    auto& provider = reinterpret_cast<CustomOp*>(const_cast<OrtCustomOp*>(op))->GetExecutionProviderType;
    // No CPU kernel can answer in place of a CUDA one.
    if (provider(op) != std::string("CUDAExecutionProvider")) return static_cast<OrtStatus*>(nullptr);
    provider = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
    return CustomOpDomain_Add_::call()(domain, op);
  });
  KernelContext_GetGPUComputeStream_::replace([](const OrtKernelContext*, void** stream) -> OrtStatus* {
    return *stream = &session_stream, nullptr;
  });
  KernelContext_GetResource_::replace([](const OrtKernelContext* context, int version, int id, void** value) {
    if (provider_use_tf32 < 0) return KernelContext_GetResource_::call()(context, version, id, value);
    *value = reinterpret_cast<void*>(intptr_t{id == kUseTf32Resource && provider_use_tf32});
    return static_cast<OrtStatus*>(nullptr);
  });
  KernelContext_GetScratchBuffer_::replace([](auto... arguments) {
    __atomic_add_fetch(&scratch_on_stream, 1, __ATOMIC_RELAXED);
    return KernelContext_GetScratchBuffer_::call()(arguments...);
  });
  AllocatorAlloc_::replace([](auto... arguments) {
    ++memory_off_stream;
    return AllocatorAlloc_::call()(arguments...);
  });
  GetTensorMemoryInfo_::replace([](const OrtValue* value, const OrtMemoryInfo** memory) -> OrtStatus* {
    if (!provider_constants_elsewhere) return GetTensorMemoryInfo_::call()(value, memory);
    return *memory = reinterpret_cast<OrtMemoryInfo*>(&other_device), nullptr;
  });
  MemoryInfoGetDeviceType_::replace([](const OrtMemoryInfo* memory, OrtMemoryInfoDeviceType* type) {
    *type = OrtMemoryInfoDeviceType(memory != reinterpret_cast<OrtMemoryInfo*>(&other_device));
  });
  MemoryInfoGetId_::replace(
      [](const OrtMemoryInfo*, int* id) -> OrtStatus* { return *id = provider_device, nullptr; });

  emulation::on_launch = [](void* stream) -> int {
    int device = 0;
    cudaGetDevice(&device);
    emulation::expect(device == provider_device, "a launch is on another device");
    emulation::expect(!stream || stream == &session_stream, "a launch is on another stream");
    __atomic_add_fetch(stream ? &launches_in_runs : &launches_at_load, 1, __ATOMIC_RELAXED);
    return provider_fails_launches ? cudaErrorInvalidValue : cudaSuccess;
  };
}

}  // namespace

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const ApiBase* base) {
  std::copy_n(reinterpret_cast<void* const*>(base->GetApi(kApiVersion)), kSlots, real);
  std::copy_n(real, kSlots, disguised);
  disguise();
  const ApiBase wrapped{[](uint32_t) { return reinterpret_cast<const OrtApi*>(disguised); },
                        base->GetVersionString};
  return RegisterShippedOps(options, &wrapped);
}
