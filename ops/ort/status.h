// Converts between the runtime's statuses and our exceptions. No exception crosses the C boundary.
#pragma once

#include <memory>
#include <new>

#include "core/sizes.h"
#include "ort/api.h"

namespace onnxshift::ort {

inline bool succeeded(OrtStatus* status) {
  if (status) ReleaseStatus(status);
  return !status;
}

inline void check(OrtStatus* status) {
  if (!status) return;
  const std::unique_ptr<OrtStatus, decltype(&succeeded)> owner(status, succeeded);
  fail(GetErrorMessage(status));
}

template <class Body>
OrtStatus* guarded(Body&& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    return CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return CreateStatus(ORT_FAIL, "out of memory");
  } catch (const std::exception& error) {
    return CreateStatus(ORT_FAIL, error.what());
  } catch (...) {
    return CreateStatus(ORT_FAIL, "unknown error");
  }
}

struct Release {
  void operator()(OrtTensorTypeAndShapeInfo* info) const { ReleaseTensorTypeAndShapeInfo(info); }
  void operator()(OrtAllocator* allocator) const { ReleaseAllocator(allocator); }
};
template <class T>
using Owned = std::unique_ptr<T, Release>;

inline Shape dimensions(const OrtTensorTypeAndShapeInfo* info) {
  size_t rank = 0;
  check(GetDimensionsCount(info, &rank));
  Shape shape(rank);
  check(GetDimensions(info, shape.data(), rank));
  return shape;
}

}  // namespace onnxshift::ort
