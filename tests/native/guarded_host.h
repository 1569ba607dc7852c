// A host whose every buffer touches a guard page, and is poisoned until a kernel writes it.
#pragma once

#include <map>
#include <mutex>

#include "host.h"

namespace onnxshift::testing {

class GuardedHost : public Host {
 public:
  explicit GuardedHost(const Conditions& conditions) : conditions_(conditions) {}
  // A fault if the kernel kept any scratch.
  ~GuardedHost() override;

  const void* upload(const std::string& bytes) override;
  std::string download(const void* buffer, size_t bytes) override;
  void* allocate(size_t bytes) override;
  void release(void* scratch) noexcept override;
  void run_tasks(int64_t count, const std::function<void(int64_t)>& task) override;

 private:
  struct Buffer {
    char* pages;
    int order;  // they span 2^order bytes
    bool input;
  };
  void* place(size_t bytes, size_t alignment, bool input);

  const Conditions conditions_;
  std::mutex mutex_;
  std::map<void*, Buffer> buffers_;
  int64_t allocations_ = 0;
};

}  // namespace onnxshift::testing
