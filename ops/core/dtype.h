// The types of elements. A type that is not listed here is an error, never another type.
#pragma once

#include "core/error.h"
#include "core/half.h"

namespace onnxshift {

// ONNX's numbers.
enum class DType {
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kFloat16 = 10,
  kFloat64 = 11
};

struct DTypeFacts {
  const char* name;  // numpy's
  int64_t size;
};

inline DTypeFacts facts_of(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::kFloat32: return {"float32", 4};
    case DType::kFloat16: return {"float16", 2};
    case DType::kFloat64: return {"float64", 8};
    case DType::kUint8: return {"uint8", 1};
    case DType::kInt8: return {"int8", 1};
    case DType::kInt32: return {"int32", 4};
    case DType::kInt64: return {"int64", 8};
  }
  // clang-format on
  fail("element type ", static_cast<int>(dtype), " is unknown");
}

inline const char* name_of(DType dtype) { return facts_of(dtype).name; }
inline int64_t size_of(DType dtype) { return facts_of(dtype).size; }

// Calls `visit` with a value of the type that a floating-point `dtype` is stored as.
template <class Visit>
void with_stored_type(DType dtype, Visit&& visit) {
  if (dtype == DType::kFloat16) return visit(Half{});
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kFloat64) return visit(double{});
  fail("a floating-point type is needed, got ", name_of(dtype));
}

// The same for integers too.
template <class Visit>
void with_any_type(DType dtype, Visit&& visit) {
  if (dtype == DType::kUint8) return visit(uint8_t{});
  if (dtype == DType::kInt8) return visit(int8_t{});
  if (dtype == DType::kInt32) return visit(int32_t{});
  if (dtype == DType::kInt64) return visit(int64_t{});
  with_stored_type(dtype, visit);
}

inline bool is_floating(DType dtype) {
  bool floating = false;
  with_any_type(dtype, [&](auto stored) { floating = !std::is_integral_v<decltype(stored)>; });
  return floating;
}

}  // namespace onnxshift
