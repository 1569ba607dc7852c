// A GPU on the CPU, for tests. This folder stands in for the toolkit's headers, so the shipped kernels
// compile unchanged. A thread is a fiber, one block runs at a time, and a warp runs alone until all of it
// waits at a barrier: as far ahead of the others as hardware may take it.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

namespace emulation {

constexpr int kWarp = 32;

// Of blocks, of the warps in a block, and of the lanes in a warp.
enum class Order { kForward, kBackward, kShuffled };

struct Device {
  int architecture = 90, multiprocessors = 132, shared_limit = 227 * 1024;
  Order order = Order::kForward;
  // A fault of the device or its driver, for the library's self-check to find: "old-driver", "no-code",
  // "lost-work", "tf32-load" or "shuffle".
  std::string defect = {};
};
inline Device device;

// If set, sees every launch and gives its cudaError_t.
inline int (*on_launch)(void* stream) = nullptr;

// Whether the variable MUTANT names this planted fault.
bool mutated(const char* name);

// Ends the process, as a kernel cannot throw.
[[noreturn]] void fault(const char* message);
inline void expect(bool condition, const char* message) {
  if (!condition) fault(message);
}

// Shared memory begins each block as NaN, and AddressSanitizer guards what lies past `shared_bytes`.
void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel);
bool in_shared_memory(const void* begin, size_t bytes);

void meet_block();

// Waits for the warp's 32 lanes, which must all bring the same `operation`. It runs once, on what they bring.
using WarpOperation = void (*)(void* const* arguments);
void meet_warp(WarpOperation operation, void* argument);

// The destination holds NaN until this thread waits for the copy's batch.
void start_copy(void* to, const void* from, size_t bytes);
void commit_copies();
void wait_for_copies(size_t batches_left);

}  // namespace emulation
