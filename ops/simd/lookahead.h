// A queue of memory that a kernel will soon need. The matrix product, which leaves the memory system idle,
// fetches from it as it runs, and so hides the misses of the phases around it.
#pragma once

#include <algorithm>

#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN

class Lookahead {
 public:
  // What does not fit in the queue is dropped. Addresses are numbers, since they may lie outside any buffer.
  void add(const void* base, int64_t first_byte, int64_t bytes) {
    if (next_ == count_) next_ = count_ = 0;
    const uintptr_t begin = uintptr_t(base) + first_byte;
    for (int64_t at = 0; at < bytes && count_ < kCapacity; at += kEntryBytes) entries_[count_++] = begin + at;
  }

  void add(const void* tensor, DType dtype, const Layout& layout, const Region& region) {
    const int64_t size = size_of(dtype), block = layout.block;
    const int64_t blocks = ceil_div(region.channel % block + region.channels, block);
    // The line that a row begins in came with the pixels before it.
    const int64_t first =
        layout.at(region.image, region.channel / block * block, region.pixel) * size + kLine - 1;
    for (int64_t b = 0; b < blocks && count_ < kCapacity; ++b)
      add(tensor, first + b * block * layout.pixels * size, region.pixels * block * size);
  }

  void clear() { next_ = count_ = 0; }
  bool empty() const { return next_ == count_; }

  ONNXSHIFT_INLINE void fetch_next() {
    const uintptr_t address = entries_[next_++];
    unroll<kEntryBytes / kLine>([&](auto line)
                                    ONNXSHIFT_LAMBDA { prefetch<kSecondLevel>(address + line * kLine); });
  }

 private:
  static constexpr int kLine = 64, kEntryBytes = 6 * kLine, kCapacity = 1024;
  int next_ = 0, count_ = 0;
  uintptr_t entries_[kCapacity];
};

ONNXSHIFT_TARGET_END
