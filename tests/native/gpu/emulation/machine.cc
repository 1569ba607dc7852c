#include "machine.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

namespace onnxshift::gpu {
alignas(128) unsigned char shared_memory[256 * 1024];
}

// swapcontext makes a system call for each switch, and a test makes hundreds of millions of them.
extern "C" void emulation_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
emulation_switch:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  ret
  .popsection
)");

namespace emulation {
namespace {

using onnxshift::gpu::shared_memory;
constexpr int kMostThreads = 1024, kStackWords = 16 * 1024, kSavedRegisters = 6;

struct Copy {
  void* to;
  const void* from;
  size_t bytes, batch;
};

struct Fiber {
  enum State { kReady, kAtWarp, kAtBarrier, kDone } state;
  void* stack_top;
  WarpOperation operation;
  void* argument;
  std::vector<Copy> copies;
  size_t batches;
};

alignas(16) void* stacks[kMostThreads][kStackWords];
Fiber fibers[kMostThreads], *current;
void* scheduler;
const std::function<void()>* body;
size_t shared_size;

void wait_in(Fiber::State state) {
  current->state = state;
  emulation_switch(&current->stack_top, scheduler);
}

// A fiber serves one thread of every block.
void serve() {
  while (true) {
    (*body)();
    expect(current->copies.empty(), "a thread ended with copies in flight");
    wait_in(Fiber::kDone);
  }
}

std::vector<unsigned> in_order(unsigned count) {
  static std::minstd_rand random;
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (device.order == Order::kBackward) std::reverse(numbers.begin(), numbers.end());
  if (device.order == Order::kShuffled) std::shuffle(numbers.begin(), numbers.end(), random);
  return numbers;
}

// Until every lane is at a barrier or done. This loop is most of the emulation's time.
__attribute__((no_sanitize("address", "undefined"))) void run_warp(unsigned first, const unsigned* lanes) {
  for (Fiber* warp = fibers + first;;) {
    void* arguments[kWarp];
    int meeting = 0;
    for (int turn = 0; turn < kWarp; ++turn) {
      threadIdx.x = first + lanes[turn];
      current = warp + lanes[turn];
      emulation_switch(&scheduler, current->stack_top);
      meeting += current->state == Fiber::kAtWarp;
      arguments[lanes[turn]] = current->argument;
    }
    if (meeting == 0) return;
    for (int lane = 0; lane < kWarp; ++lane) {
      if (meeting < kWarp || warp[lane].operation != warp->operation)
        fault("a warp diverged at a warp operation");
    }
    warp->operation(arguments);
  }
}

void run_block(unsigned threads) {
  std::memset(shared_memory, 0xff, shared_size);
  while (true) {
    const std::vector<unsigned> lanes = in_order(kWarp);
    for (unsigned warp : in_order(threads / kWarp)) run_warp(warp * kWarp, lanes.data());
    const auto done =
        std::count_if(fibers, fibers + threads, [](auto& f) { return f.state == Fiber::kDone; });
    if (done == threads) return;
    expect(done == 0, "some threads ended while others wait at a barrier");
  }
}

}  // namespace

void fault(const char* message) {
  std::fprintf(stderr, "emulation: %s (block %u, thread %u)\n", message, blockIdx.x, threadIdx.x);
  std::abort();
}

bool mutated(const char* name) {
  static const char* const chosen = std::getenv("MUTANT");
  return chosen && std::strcmp(chosen, name) == 0;
}

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  expect(threads % kWarp == 0, "only whole warps are emulated");
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (fibers[thread].stack_top) continue;
    void** return_address = stacks[thread] + kStackWords - 2;  // aligned as after a call
    *return_address = reinterpret_cast<void*>(serve);
    fibers[thread].stack_top = return_address - kSavedRegisters;
  }
  body = &kernel;
  shared_size = shared_bytes;
  ASAN_POISON_MEMORY_REGION(shared_memory, sizeof shared_memory);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, shared_bytes);
  for (unsigned block : in_order(blocks)) {
    blockIdx.x = block;
    run_block(threads);
  }
}

bool in_shared_memory(const void* begin, size_t bytes) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(begin) - reinterpret_cast<uintptr_t>(shared_memory);
  return offset <= shared_size && offset + bytes <= shared_size;
}

void meet_block() { wait_in(Fiber::kAtBarrier); }

void meet_warp(WarpOperation operation, void* argument) {
  current->operation = operation;
  current->argument = argument;
  wait_in(Fiber::kAtWarp);
}

void start_copy(void* to, const void* from, size_t bytes) {
  expect((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes == 0,
         "a copy is misaligned");
  expect(in_shared_memory(to, bytes), "a copy ends outside shared memory");
  std::memset(to, 0xff, bytes);
  current->copies.push_back({to, from, bytes, current->batches});
}

void commit_copies() { ++current->batches; }

void wait_for_copies(size_t batches_left) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->batch + batches_left < current->batches; ++copy) {
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace emulation
