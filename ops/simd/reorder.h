// Copies a whole batch between a tensor and a working copy in another layout, on the host's threads.
#pragma once

#include "core/scratch.h"
#include "simd/tile.h"

ONNXSHIFT_TARGET_BEGIN

// The same images in blocks of `block` channels, of which the last may be padded.
inline Layout in_blocks(const Layout& layout, int64_t block) {
  return {round_up(layout.channels, block), layout.pixels, block};
}

template <class Real>
Real* take_images(Scratch& scratch, int64_t batch, const Layout& layout) {
  return scratch.take<Real>(checked_product({batch, layout.channels, layout.pixels}));
}

// Returns a copy in_blocks, whose padding is zero.
template <class Real>
Real* copy_to_blocks(const void* tensor, DType dtype, int64_t batch, const Layout& layout, int64_t block,
                     Scratch& scratch, Runtime& runtime);

template <class Real>
void copy_from_blocks(Real* copy, int64_t block, void* tensor, DType dtype, int64_t batch,
                      const Layout& layout, Runtime& runtime);

ONNXSHIFT_TARGET_END
