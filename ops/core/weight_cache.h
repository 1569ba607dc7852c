// Keeps what a kernel derives from constant weights, once for all the nodes that read them.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

namespace onnxshift {

struct WeightSource {
  const void* data;
  int64_t bytes;
  bool constant;
  std::array<int64_t, 16> settings;  // all else that the packed form depends on
};

// A 64-bit hash.
uint64_t fingerprint(const void* data, int64_t bytes);

// Packing waits for the first run, which has the session's threads and knows which form the shapes need.
// A packed form may outlive its source, so it holds no pointer to it.
template <class Packed>
class WeightCache {
 public:
  template <class Pack>
  std::shared_ptr<const Packed> get(const WeightSource& source, Pack&& pack) {
    if (!source.constant) return pack();
    const std::lock_guard own(mutex_);
    if (!slot_) slot_ = find_slot(source);
    const std::lock_guard shared(slot_->mutex);
    if (!slot_->packed) slot_->packed = pack();
    return slot_->packed;
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<const Packed> packed;
  };

  // The host names no session, and an address may be used again while an earlier kernel still lives.
  // So the key holds the values' fingerprint too.
  static std::shared_ptr<Slot> find_slot(const WeightSource& source) {
    const std::tuple key{uintptr_t(source.data), fingerprint(source.data, source.bytes), source.settings};
    struct Registry {
      std::mutex mutex;
      std::map<std::decay_t<decltype(key)>, std::weak_ptr<Slot>> slots;
    };
    static Registry& registry = *new Registry;  // sessions may run past the end of main
    const std::lock_guard lock(registry.mutex);
    if (auto slot = registry.slots[key].lock()) return slot;
    for (auto entry = registry.slots.begin(); entry != registry.slots.end();)
      entry = entry->second.expired() ? registry.slots.erase(entry) : std::next(entry);
    auto slot = std::make_shared<Slot>();
    registry.slots[key] = slot;
    return slot;
  }

  std::mutex mutex_;
  std::shared_ptr<Slot> slot_;
};

}  // namespace onnxshift
