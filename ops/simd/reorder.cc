#include "simd/reorder.h"

ONNXSHIFT_TARGET_BEGIN
namespace {

constexpr int64_t kTaskElements = 24 * 1024;

// Calls move(region, tile) in parallel, for pieces that cover the copy.
template <class Real, class Move>
void for_each_piece(int64_t batch, const Layout& layout, int64_t block, Real* copy, Runtime& runtime,
                    Move&& move) {
  const int64_t most = round_up(ceil_div(kTaskElements, block), kLanes<Real>),
                piece = std::min(layout.pixels, most);
  const int64_t pieces = ceil_div(layout.pixels, piece), blocks = ceil_div(layout.channels, block);
  const int64_t grain = kTaskElements / (round_up(piece, kLanes<Real>) * block);
  parallel_ranges(runtime, batch * blocks * pieces, grain, [&](int64_t begin, int64_t end, Scratch&) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t pixel = index % pieces * piece, plane = index / pieces, channel = plane % blocks * block;
      move(Region{plane / blocks, channel, std::min(block, layout.channels - channel), pixel,
                  std::min(piece, layout.pixels - pixel)},
           Tile<Real>{copy + (plane * layout.pixels + pixel) * block, block, Order::kPixelMajor});
    }
  });
}

}  // namespace

template <class Real>
Real* copy_to_blocks(const void* tensor, DType dtype, int64_t batch, const Layout& layout, int64_t block,
                     Scratch& scratch, Runtime& runtime) {
  Real* copy = take_images<Real>(scratch, batch, in_blocks(layout, block));
  for_each_piece(batch, layout, block, copy, runtime, [&](const Region& region, const Tile<Real>& tile) {
    if (region.channels < block) std::fill_n(tile.data, region.pixels * block, Real{});
    read_tile(tensor, dtype, layout, region, tile);
  });
  return copy;
}

template <class Real>
void copy_from_blocks(Real* copy, int64_t block, void* tensor, DType dtype, int64_t batch,
                      const Layout& layout, Runtime& runtime) {
  for_each_piece(batch, layout, block, copy, runtime, [&](const Region& region, const Tile<Real>& tile) {
    write_tile(tensor, dtype, layout, region, tile, {});
  });
}

template float* copy_to_blocks(const void*, DType, int64_t, const Layout&, int64_t, Scratch&, Runtime&);
template double* copy_to_blocks(const void*, DType, int64_t, const Layout&, int64_t, Scratch&, Runtime&);
template void copy_from_blocks(float*, int64_t, void*, DType, int64_t, const Layout&, Runtime&);
template void copy_from_blocks(double*, int64_t, void*, DType, int64_t, const Layout&, Runtime&);

ONNXSHIFT_TARGET_END
