#include "guarded_host.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <thread>

namespace onnxshift::testing {
namespace {

constexpr int kLeastOrder = 12, kMostOrder = 30;
constexpr size_t kPage = size_t{1} << kLeastOrder, kMostSpare = 16;

// Maps 2^order bytes between two guard pages. That takes longer than a small case, so some are kept for
// reuse.
class PagePool {
 public:
  ~PagePool() {
    for (int order = kLeastOrder; order <= kMostOrder; ++order) {
      for (char* pages : spare_[order]) unmap(pages, order);
    }
  }

  char* take(int order) {
    if (!spare_[order].empty()) {
      char* pages = spare_[order].back();
      spare_[order].pop_back();
      return pages;
    }
    const size_t span = size_t{1} << order;
    void* mapped = mmap(nullptr, span + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* pages = static_cast<char*>(mapped) + kPage;
    if (mapped == MAP_FAILED || mprotect(pages, span, PROT_READ | PROT_WRITE))
      fault("could not map a buffer");
    ASAN_POISON_MEMORY_REGION(pages, span);
    return pages;
  }

  void give(char* pages, int order) {
    if (spare_[order].size() == kMostSpare) return unmap(pages, order);
    ASAN_POISON_MEMORY_REGION(pages, size_t{1} << order);
    spare_[order].push_back(pages);
  }

 private:
  static void unmap(char* pages, int order) {
    ASAN_UNPOISON_MEMORY_REGION(pages, size_t{1} << order);
    munmap(pages - kPage, (size_t{1} << order) + 2 * kPage);
  }

  std::vector<char*> spare_[kMostOrder + 1];
};

// One for each thread adds no synchronization that could hide a race from ThreadSanitizer.
thread_local PagePool pool;

}  // namespace

void* GuardedHost::place(size_t bytes, size_t alignment, bool input) {
  if (bytes > size_t{1} << kMostOrder) throw std::bad_alloc();
  int order = kLeastOrder;
  while (size_t{1} << order < bytes) ++order;
  char* pages = pool.take(order);
  char* data = conditions_.reversed ? pages : pages + (size_t{1} << order) - round_up(bytes, alignment);
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
  const std::lock_guard lock(mutex_);
  buffers_[data] = {pages, order, input};
  return data;
}

GuardedHost::~GuardedHost() {
  for (const auto& [data, buffer] : buffers_) {
    if (!buffer.input && data != output) fault("the kernel leaked scratch");
    pool.give(buffer.pages, buffer.order);
  }
}

const void* GuardedHost::upload(const std::string& bytes) {
  return std::memcpy(place(bytes.size(), 1, true), bytes.data(), bytes.size());
}

std::string GuardedHost::download(const void* buffer, size_t bytes) {
  return {static_cast<const char*>(buffer), bytes};
}

void* GuardedHost::allocate(size_t bytes) {
  if (const std::lock_guard lock(mutex_); allocations_++ == conditions_.failing_allocation) {
    throw std::bad_alloc();
  }
  // Only scratch is promised an alignment. The output has its shape, and no address yet.
  const bool is_output = !output && !output_shape.empty();
  return std::memset(place(bytes, is_output ? 1 : 64, false), conditions_.reversed ? 0x7b : 0xff, bytes);
}

void GuardedHost::release(void* scratch) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = buffers_.find(scratch);
  if (found == buffers_.end()) fault("the kernel released memory that it does not hold");
  pool.give(found->second.pages, found->second.order);
  buffers_.erase(found);
}

void GuardedHost::run_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next{0};
  const auto work = [&]() noexcept {
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      task(conditions_.reversed ? count - 1 - index : index);
    }
  };
  std::vector<std::thread> others;
  for (int64_t n = 1; n < std::min<int64_t>(conditions_.threads, count); ++n) others.emplace_back(work);
  work();
  for (std::thread& thread : others) thread.join();
}

}  // namespace onnxshift::testing
