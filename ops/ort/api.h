// The part of ONNX Runtime's C API that we call. No wheel ships the official header, and the table of
// functions is append-only, so each is declared here by its slot. Compiling this file after the official
// header, with ONNXSHIFT_CHECK_API defined, proves every slot, signature, constant and layout against it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifndef ONNXSHIFT_CHECK_API
struct OrtAllocator;
struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;
enum ONNXTensorElementDataType : int;
enum OrtCustomOpInputOutputCharacteristic : int;
enum OrtErrorCode : int;
enum OrtMemoryInfoDeviceType : int;
enum OrtMemType : int;
enum OrtOpAttrType : int;
#endif

// clang-format off
#define ONNXSHIFT_ORT_CONSTANTS(X) \
  X(OrtErrorCode, ORT_FAIL, 1) \
  X(OrtErrorCode, ORT_INVALID_ARGUMENT, 2) \
  X(OrtMemType, OrtMemTypeDefault, 0) \
  X(OrtMemType, OrtMemTypeCPUInput, -2) \
  X(OrtCustomOpInputOutputCharacteristic, INPUT_OUTPUT_REQUIRED, 0) \
  X(OrtCustomOpInputOutputCharacteristic, INPUT_OUTPUT_OPTIONAL, 1) \
  X(OrtOpAttrType, ORT_OP_ATTR_INT, 1) \
  X(OrtOpAttrType, ORT_OP_ATTR_INTS, 2) \
  X(OrtOpAttrType, ORT_OP_ATTR_FLOAT, 3) \
  X(OrtOpAttrType, ORT_OP_ATTR_FLOATS, 4) \
  X(OrtOpAttrType, ORT_OP_ATTR_STRING, 5)

#define ONNXSHIFT_ORT_FUNCTIONS(X) \
  X(0, OrtStatus*, CreateStatus, OrtErrorCode, const char*) \
  X(2, const char*, GetErrorMessage, const OrtStatus*) \
  X(26, OrtStatus*, CreateCustomOpDomain, const char*, OrtCustomOpDomain**) \
  X(27, OrtStatus*, CustomOpDomain_Add, OrtCustomOpDomain*, const OrtCustomOp*) \
  X(28, OrtStatus*, AddCustomOpDomain, OrtSessionOptions*, OrtCustomOpDomain*) \
  X(51, OrtStatus*, GetTensorMutableData, OrtValue*, void**) \
  X(57, OrtStatus*, CreateTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo**) \
  X(58, OrtStatus*, SetTensorElementType, OrtTensorTypeAndShapeInfo*, ONNXTensorElementDataType) \
  X(59, OrtStatus*, SetDimensions, OrtTensorTypeAndShapeInfo*, const int64_t*, size_t) \
  X(60, OrtStatus*, GetTensorElementType, const OrtTensorTypeAndShapeInfo*, ONNXTensorElementDataType*) \
  X(61, OrtStatus*, GetDimensionsCount, const OrtTensorTypeAndShapeInfo*, size_t*) \
  X(62, OrtStatus*, GetDimensions, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t) \
  X(63, OrtStatus*, GetSymbolicDimensions, const OrtTensorTypeAndShapeInfo*, const char**, size_t) \
  X(65, OrtStatus*, GetTensorTypeAndShape, const OrtValue*, OrtTensorTypeAndShapeInfo**) \
  X(72, OrtStatus*, MemoryInfoGetId, const OrtMemoryInfo*, int*) \
  X(75, OrtStatus*, AllocatorAlloc, OrtAllocator*, size_t, void**) \
  X(76, OrtStatus*, AllocatorFree, OrtAllocator*, void*) \
  X(77, OrtStatus*, AllocatorGetInfo, const OrtAllocator*, const OrtMemoryInfo**) \
  X(85, OrtStatus*, KernelInfoGetAttribute_float, const OrtKernelInfo*, const char*, float*) \
  X(86, OrtStatus*, KernelInfoGetAttribute_int64, const OrtKernelInfo*, const char*, int64_t*) \
  X(87, OrtStatus*, KernelInfoGetAttribute_string, const OrtKernelInfo*, const char*, char*, size_t*) \
  X(88, OrtStatus*, KernelContext_GetInputCount, const OrtKernelContext*, size_t*) \
  X(90, OrtStatus*, KernelContext_GetInput, const OrtKernelContext*, size_t, const OrtValue**) \
  X(91, OrtStatus*, KernelContext_GetOutput, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**) \
  X(93, void, ReleaseStatus, OrtStatus*) \
  X(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo*) \
  X(130, OrtStatus*, AddSessionConfigEntry, OrtSessionOptions*, const char*, const char*) \
  X(132, void, ReleaseAllocator, OrtAllocator*) \
  X(162, OrtStatus*, KernelInfoGetAttributeArray_float, const OrtKernelInfo*, const char*, float*, size_t*) \
  X(163, OrtStatus*, KernelInfoGetAttributeArray_int64, const OrtKernelInfo*, const char*, int64_t*, size_t*) \
  X(193, OrtStatus*, KernelContext_GetGPUComputeStream, const OrtKernelContext*, void**) \
  X(194, OrtStatus*, GetTensorMemoryInfo, const OrtValue*, const OrtMemoryInfo**) \
  X(225, void, MemoryInfoGetDeviceType, const OrtMemoryInfo*, OrtMemoryInfoDeviceType*) \
  X(237, OrtStatus*, HasSessionConfigEntry, const OrtSessionOptions*, const char*, int*) \
  X(238, OrtStatus*, GetSessionConfigEntry, const OrtSessionOptions*, const char*, char*, size_t*) \
  X(249, OrtStatus*, KernelInfoGetConstantInput_tensor, const OrtKernelInfo*, size_t, int*, const OrtValue**) \
  X(265, OrtStatus*, KernelContext_GetResource, const OrtKernelContext*, int, int, void**) \
  X(267, OrtStatus*, ShapeInferContext_GetInputCount, const OrtShapeInferContext*, size_t*) \
  X(268, OrtStatus*, ShapeInferContext_GetInputTypeShape, const OrtShapeInferContext*, size_t, OrtTensorTypeAndShapeInfo**) \
  X(269, OrtStatus*, ShapeInferContext_GetAttribute, const OrtShapeInferContext*, const char*, const OrtOpAttr**) \
  X(270, OrtStatus*, ShapeInferContext_SetOutputTypeShape, const OrtShapeInferContext*, size_t, const OrtTensorTypeAndShapeInfo*) \
  X(271, OrtStatus*, SetSymbolicDimensions, OrtTensorTypeAndShapeInfo*, const char**, size_t) \
  X(272, OrtStatus*, ReadOpAttr, const OrtOpAttr*, OrtOpAttrType, void*, size_t, size_t*) \
  X(274, OrtStatus*, KernelContext_ParallelFor, const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*) \
  X(277, OrtStatus*, KernelContext_GetScratchBuffer, const OrtKernelContext*, const OrtMemoryInfo*, size_t, void**) \
  X(278, OrtStatus*, KernelInfoGetAllocator, const OrtKernelInfo*, OrtMemType, OrtAllocator**)

#define ONNXSHIFT_ORT_CUSTOM_OP(X) \
  X(void*, CreateKernel, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*) \
  X(const char*, GetName, const OrtCustomOp*) \
  X(const char*, GetExecutionProviderType, const OrtCustomOp*) \
  X(ONNXTensorElementDataType, GetInputType, const OrtCustomOp*, size_t) \
  X(size_t, GetInputTypeCount, const OrtCustomOp*) \
  X(ONNXTensorElementDataType, GetOutputType, const OrtCustomOp*, size_t) \
  X(size_t, GetOutputTypeCount, const OrtCustomOp*) \
  X(void, KernelCompute, void*, OrtKernelContext*) \
  X(void, KernelDestroy, void*) \
  X(OrtCustomOpInputOutputCharacteristic, GetInputCharacteristic, const OrtCustomOp*, size_t) \
  X(OrtCustomOpInputOutputCharacteristic, GetOutputCharacteristic, const OrtCustomOp*, size_t) \
  X(OrtMemType, GetInputMemoryType, const OrtCustomOp*, size_t) \
  X(int, GetVariadicInputMinArity, const OrtCustomOp*) \
  X(int, GetVariadicInputHomogeneity, const OrtCustomOp*) \
  X(int, GetVariadicOutputMinArity, const OrtCustomOp*) \
  X(int, GetVariadicOutputHomogeneity, const OrtCustomOp*) \
  X(OrtStatus*, CreateKernelV2, const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**) \
  X(OrtStatus*, KernelComputeV2, void*, OrtKernelContext*) \
  X(OrtStatus*, InferOutputShapeFn, const OrtCustomOp*, OrtShapeInferContext*) \
  X(int, GetStartVersion, const OrtCustomOp*) \
  X(int, GetEndVersion, const OrtCustomOp*) \
  X(size_t, GetMayInplace, int**, int**) \
  X(void, ReleaseMayInplace, int*, int*) \
  X(size_t, GetAliasMap, int**, int**) \
  X(void, ReleaseAliasMap, int*, int*)
// clang-format on

namespace onnxshift::ort {

constexpr uint32_t kApiVersion = 20;
// The CUDA provider's resource whose pointer is the value of its `use_tf32` option.
constexpr int kCudaResourceVersion = 3, kUseTf32Resource = 10011;

struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

#define X(result, name, ...) result (*name)(__VA_ARGS__);
struct CustomOp {
  uint32_t version;
  ONNXSHIFT_ORT_CUSTOM_OP(X)
};
#undef X

#define X(type, name, value) constexpr type name = static_cast<type>(value);
ONNXSHIFT_ORT_CONSTANTS(X)
#undef X

// The host's table. Set once, when the library is first registered.
inline const OrtApi* api = nullptr;

#define X(slot, result, name, ...)                                                   \
  template <class... Arguments>                                                      \
  result name(Arguments... arguments) {                                              \
    return reinterpret_cast<result (*const*)(__VA_ARGS__)>(api)[slot](arguments...); \
  }
ONNXSHIFT_ORT_FUNCTIONS(X)
#undef X

#ifdef ONNXSHIFT_CHECK_API
// Convertible, not the same: the official functions are also noexcept.
#define X(slot, result, name, ...)                                 \
  static_assert(offsetof(::OrtApi, name) == slot * sizeof(void*)); \
  static_assert(std::is_convertible_v<decltype(::OrtApi::name), result (*)(__VA_ARGS__)>);
ONNXSHIFT_ORT_FUNCTIONS(X)
#undef X
#define ONNXSHIFT_SAME_MEMBER(Ours, Theirs, name)                \
  static_assert(offsetof(Ours, name) == offsetof(Theirs, name)); \
  static_assert(std::is_convertible_v<decltype(Theirs::name), decltype(Ours::name)>);
#define X(result, name, ...) ONNXSHIFT_SAME_MEMBER(CustomOp, ::OrtCustomOp, name)
ONNXSHIFT_ORT_CUSTOM_OP(X)
#undef X
ONNXSHIFT_SAME_MEMBER(CustomOp, ::OrtCustomOp, version)
ONNXSHIFT_SAME_MEMBER(ApiBase, ::OrtApiBase, GetApi)
ONNXSHIFT_SAME_MEMBER(ApiBase, ::OrtApiBase, GetVersionString)
#define X(type, name, value) static_assert(::name == name && sizeof(type) == sizeof(int));
ONNXSHIFT_ORT_CONSTANTS(X)
#undef X
#ifdef ORT_CUDA_RESOURCE_VERSION  // from cuda_resource.h
static_assert(ORT_CUDA_RESOURCE_VERSION >= kCudaResourceVersion && use_tf32_t == kUseTf32Resource);
#endif
static_assert(ORT_API_VERSION != kApiVersion || sizeof(CustomOp) == sizeof(::OrtCustomOp));
#endif

}  // namespace onnxshift::ort
