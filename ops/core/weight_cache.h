// Keeps what a kernel derives from constant weights.
#pragma once

#include <memory>
#include <mutex>

namespace onnxshift {

// Packing waits for the first run, which has the session's threads and knows which form the shapes need.
template <class Packed>
class WeightCache {
 public:
  template <class Pack>
  std::shared_ptr<const Packed> get(bool constant, Pack&& pack) {
    if (!constant) return pack();
    const std::lock_guard lock(mutex_);
    if (!packed_) packed_ = pack();
    return packed_;
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<const Packed> packed_;
};

}  // namespace onnxshift
