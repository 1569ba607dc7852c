// What a host needs from the CUDA build. This header includes nothing of CUDA's.
#pragma once

#include <string>
#include <vector>

#include "core/op.h"

namespace onnxshift::gpu {

// An int64 input holds sizes, which the host checks before a launch. It stays in the host's memory.
inline bool stays_on_host(DType input) { return input == DType::kInt64; }

// Every op that has a CUDA kernel. Listing them needs no driver.
std::vector<Op> ops();

// A JSON object: the toolkit's version and the architectures that were compiled.
std::string describe_build();

// Makes the calling thread launch on this device.
void use_device(int device);

// Waits for the queue. Only loading may: a run can be part of a captured graph.
void finish(const Queue& queue);

// Copies to or from the device after the queue's work, and waits.
void copy_and_finish(void* to, const void* from, size_t bytes, const Queue& queue);

}  // namespace onnxshift::gpu
