// DeformConv as an implicit matrix product: filters by pixels, with no column buffer.
//
// A block owns 64 pixels and up to 256 filters, and walks the depth a step of 128 bytes at a time. Three
// steps are in progress at once, with one barrier between rounds: while step s is multiplied, the weights
// and corners of s + 1 are on their way, and so are the offsets of s + 2. Each has two buffers.
#pragma once

#include "deform_conv/gpu_plan.cuh"

namespace onnxshift::gpu {

// The compiler leaves registers for this many blocks on a multiprocessor. Only the device knows how many fit.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kWantedTiles = 1;  // its shared memory holds no more
#else
constexpr int kWantedTiles = 2;
#endif
constexpr int kSitePitch = kTileColumns + 1;  // so that the samples of a pixel share no bank

struct Implicit {
  Layer layer;
  const void* weights;
  void* partial_sums;  // null, or an output for each split of the depth, before bias and activation
  int filters, rows, sites, runs;  // in a group
  int steps, split_steps;
  int pack_bits;                              // a run has 2^pack_bits packs
  Divisor<int> offset_runs;                   // in an offset group
  Divisor<int> filter_tiles, groups, splits;  // a block's digits, last first; the rest is its pixel tile
};

// The block's shared memory. In the end, the product takes the operands' place.
template <class Product>
struct Buffers {
  using T = typename Product::Element;
  using Lines = typename Product::Lines;
  static constexpr int kStagePacks = Lines::kPacks;
  static_assert((Product::kRows * kTileColumns +
                 kSumPadding * (Product::kRows > kTileColumns ? Product::kRows : kTileColumns)) *
                    sizeof(Real<T>) <=
                2 * kStagePacks * kPackBytes);
  // The widest tile has no registers for a second site in each thread.
  static constexpr int kMostSites = Product::kRows < 256 ? kLinePacks : kThreads / kTileColumns;
  int step_sites;

  int bytes() const {
    return kTileColumns * int(sizeof(Pixel)) +
           2 * (kStagePacks * kPackBytes +
                step_sites * kSitePitch * int(sizeof(Blend<Real<T>>) + sizeof(Cell)));
  }
  ONNXSHIFT_DEVICE Pack<T>* weights(int step) const {
    return reinterpret_cast<Pack<T>*>(shared_memory) + (step & 1) * kStagePacks;
  }
  ONNXSHIFT_DEVICE Pack<T>* columns(int step) const { return weights(step) + Lines::at(Product::kRows, 0); }
  ONNXSHIFT_DEVICE int entry(int step, int site, int column) const {
    return ((step & 1) * step_sites + site) * kSitePitch + column;
  }
  ONNXSHIFT_DEVICE Pixel* pixels() const { return reinterpret_cast<Pixel*>(weights(0) + 2 * kStagePacks); }
  ONNXSHIFT_DEVICE Blend<Real<T>>* blends() const {
    return reinterpret_cast<Blend<Real<T>>*>(pixels() + kTileColumns);
  }
  ONNXSHIFT_DEVICE Cell* cells() const {
    return reinterpret_cast<Cell*>(blends() + 2 * step_sites * kSitePitch);
  }
};

template <class Product, int Rank>
ONNXSHIFT_DEVICE void multiply_tile(const Implicit& p) {
  using T = typename Product::Element;
  using Lines = typename Product::Lines;
  constexpr int kRows = Product::kRows, kLines = kThreads / kLinePacks;  // that the block fills at once
  constexpr int kOwnColumns = kTileColumns / kLines,
                kOwnSites = Buffers<Product>::kMostSites * kTileColumns / kThreads;
  // The widest tiles have registers for the corners of only one column at a time.
  constexpr int kParts = kRows * sizeof(Real<T>) > 512 ? kOwnColumns : 1, kPartColumns = kOwnColumns / kParts;
  const Sampler& sampler = p.layer.sampler;
  const Buffers<Product> buffers{kLinePacks >> p.pack_bits};
  int tile = blockIdx.x;
  const int first_row = p.filter_tiles.peel(tile) * kRows, group = p.groups.peel(tile),
            split = p.splits.peel(tile);
  const int first_step = split * p.split_steps, end_step = min(first_step + p.split_steps, p.steps);

  // A thread has two jobs. It locates sites for one pixel, and it fills one slot of some lines.
  const int own_column = threadIdx.x % kTileColumns, own_site = threadIdx.x / kTileColumns;
  const int slot = threadIdx.x % kLinePacks, line = threadIdx.x / kLinePacks;
  const int slot_site = slot >> p.pack_bits, slot_pack = slot - (slot_site << p.pack_bits);
  const char* data = sampler.x.data + slot_pack * kPackBytes;
  const int64_t first_pixel = int64_t{tile} * kTileColumns, pixels = p.layer.batch * sampler.pixels.value;
  const int columns = pixels - first_pixel < kTileColumns ? int(pixels - first_pixel) : kTileColumns;
  Pixel& pixel = buffers.pixels()[own_column];  // registers are short
  if (own_site == 0) {
    int64_t image = first_pixel + own_column;
    const int64_t index = sampler.pixels.peel(image);
    pixel = sampler.pixel_at(image, index);
  }
  __syncthreads();
  // Calls visit(n, site, real, run, tap) for this thread's sites in a step. One that is not real is padding.
  const auto for_own_sites = [&](int step, auto visit) {
#pragma unroll
    for (int n = 0; n < kOwnSites; ++n) {
      const int site = own_site + n * (kThreads / kTileColumns);
      if (step >= end_step || site >= buffers.step_sites) continue;
      int run = step * buffers.step_sites + site;
      const bool real = run < p.sites && own_column < columns;
      const int tap = sampler.taps.peel(run);
      visit(n, site, real, group * p.runs + run, tap);
    }
  };

  Product product;
#pragma unroll 1
  for (int step = first_step - 2; step < end_step; ++step) {
    const int next = step + 1;
    const bool fills = next >= first_step && next < end_step;
    if (fills) {
      const Pack<T>* weights = static_cast<const Pack<T>*>(p.weights) +
                               ((int64_t{group} * p.steps + next) * p.rows + first_row) * kLinePacks;
#pragma unroll
      for (int n = 0; n < kRows / kLines; ++n) {
        start_copy(buffers.weights(next) + Lines::at(line + n * kLines, slot),
                   weights + n * kThreads + threadIdx.x);
      }
    }
    Move<T> moves[kOwnSites] = {};
    for_own_sites(step + 2, [&](int n, int, bool real, int offset_group, int tap) {
      p.offset_runs.peel(offset_group);
      if (real) moves[n] = sampler.read<T, Rank>(pixel, offset_group, tap);
    });

#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      const auto column = [&](int n) { return line + (part * kPartColumns + n) * kLines; };
      Corners<T, Rank> corners[kPartColumns];
#pragma unroll
      for (int n = 0; n < kPartColumns; ++n) {
        const Cell cell = fills ? buffers.cells()[buffers.entry(next, slot_site, column(n))] : Cell{};
        corners[n].load(sampler.x, data, cell);
      }
      if (constexpr int kPacks = kLinePacks / kParts; step >= first_step) {
        const int first = part * Lines::at(0, kPacks);
        product.add(buffers.weights(step) + first, buffers.columns(step) + first, kPacks);
      }
#pragma unroll
      for (int n = 0; n < kPartColumns; ++n) {
        if (!fills) continue;
        const int entry = buffers.entry(next, slot_site, column(n));
        Real<T> values[kLanes<T>] = {};
        corners[n].finish(values, sampler.x, data, {buffers.cells()[entry], buffers.blends()[entry]});
        if constexpr (Product::kTf32) {
#pragma unroll
          for (float& value : values) value = round_to_tf32(value);
        }
        buffers.columns(next)[Lines::at(column(n), slot)] = Pack<T>::of(values);
      }
    }

    for_own_sites(step + 2, [&](int n, int site, bool real, int run, int tap) {
      const Sample<Real<T>> sample =
          real ? sampler.sample<T, Rank>(pixel, run, tap, moves[n]) : Sample<Real<T>>{};
      buffers.cells()[buffers.entry(step, site, own_column)] = sample.cell;
      buffers.blends()[buffers.entry(step, site, own_column)] = sample.blend;
    });
    finish_copies();
  }

  // The tile goes through shared memory in the output's order, so that a warp writes consecutive elements.
  const Output& output = p.layer.output;
  const bool last = output.strides.pixel > 1;
  const TileStrides strides =
      last ? TileStrides{1, kRows + kSumPadding} : TileStrides{kTileColumns + kSumPadding, 1};
  Real<T>* sums = reinterpret_cast<Real<T>*>(shared_memory);
  product.store(sums, strides);
  __syncthreads();
  // A thread keeps its filter and steps through the pixels, or the other way round.
  const int rows = min(p.filters - first_row, kRows);
  const int row = last ? threadIdx.x % kRows : own_site, column = last ? threadIdx.x / kRows : own_column;
  if (row >= rows || column >= columns) return;
  const int row_step = last ? 0 : kThreads / kTileColumns, column_step = last ? kThreads / kRows : 0;
  const int count = last ? int(ceil_div(columns - column, kThreads / kRows))
                         : int(ceil_div(rows - row, kThreads / kTileColumns));
  int64_t image = first_pixel + column;
  const int64_t index = sampler.pixels.peel(image), step = output.strides.at(0, row_step, column_step);
  const int filter = group * p.filters + first_row + row,
            tile_step = row_step * strides.row + column_step * strides.column;
  const int64_t at = output.strides.at(image, filter, index);
  sums += row * strides.row + column * strides.column;
  if (p.partial_sums) {
    Real<T>* partial =
        static_cast<Real<T>*>(p.partial_sums) + split * p.layer.batch * output.strides.image + at;
#pragma unroll 4
    for (int n = 0; n < count; ++n) partial[n * step] = sums[n * tile_step];
  } else {
#pragma unroll 4
    for (int n = 0; n < count; ++n)
      output.write<T>(at + n * step, filter + n * row_step, sums[n * tile_step]);
  }
}

template <class Product, int Rank>
ONNXSHIFT_KERNEL(kThreads, sizeof(typename Product::Element) < 8 ? kWantedTiles : 1)
deform_product(const __grid_constant__ Implicit p) {
  if constexpr (Product::kCompiled) multiply_tile<Product, Rank>(p);
}

struct Splits {
  Output output;
  const void* partial_sums;
  int splits;
  int64_t items;
  Divisor<int64_t> filter_stride, filters;
};

// In a fixed order, so that a result is the same in every run.
template <class T>
ONNXSHIFT_KERNEL(kThreads, 4)
add_splits(const __grid_constant__ Splits p) {
  const int64_t item = item_index();
  if (item >= p.items) return;
  Real<T> sum = 0;
#pragma unroll 4
  for (int split = 0; split < p.splits; ++split)
    sum += static_cast<const Real<T>*>(p.partial_sums)[split * p.items + item];
  int64_t planes = item;
  p.filter_stride.peel(planes);
  p.output.write<T>(item, p.filters.peel(planes), sum);
}

// Launches the widest of these products that suits the filters and fits the device.
template <int Rank, class Product, class... Narrower>
void launch_product(const Layer& layer, const DeformProblem& problem, const Plan& plan, Scratch& scratch,
                    const Queue& queue) {
  using T = typename Product::Element;
  constexpr int kLeastSplitSteps = 6;  // each split pays for two steps of lead, and for its partial sums
  const int64_t filters = problem.filters / problem.group;
  const Buffers<Product> buffers{kLinePacks / plan.run_packs};
  if constexpr (sizeof...(Narrower) > 0) {
    const bool wasteful = filters <= Product::kRows / 2 || widest_tile(filters, 256) < Product::kRows;
    if (wasteful || buffers.step_sites > buffers.kMostSites || buffers.bytes() > shared_limit())
      return launch_product<Rank, Narrower...>(layer, problem, plan, scratch, queue);
  }
  const int64_t filter_tiles = ceil_div(filters, Product::kRows),
                pixels = layer.batch * layer.sampler.pixels.value;
  const int64_t tiles = filter_tiles * plan.groups * ceil_div(pixels, kTileColumns);
  // A grid that would leave the device partly idle is cut along the depth too.
  const int64_t room = resident_blocks(deform_product<Product, Rank>, kThreads, buffers.bytes()) / tiles;
  const int64_t split_steps =
      ceil_div(plan.steps, std::max<int64_t>(std::min(room, plan.steps / kLeastSplitSteps), 1));
  const int64_t splits = ceil_div(plan.steps, split_steps), outputs = pixels * problem.filters;
  Real<T>* partial_sums = splits > 1 ? scratch.take<Real<T>>(splits * outputs) : nullptr;
  const int64_t copy = Product::kTf32 ? plan.groups * plan.steps * plan.rows * kLinePacks : 0;
  launch(deform_product<Product, Rank>, {tiles * splits, kThreads, buffers.bytes()}, queue,
         Implicit{layer, static_cast<const Pack<T>*>(plan.weights) + copy, partial_sums, int(filters),
                  int(plan.rows), int(plan.sites), int(plan.runs / plan.groups), int(plan.steps),
                  int(split_steps), Divisor<int>(plan.run_packs).shift, plan.runs / problem.offset_group,
                  filter_tiles, plan.groups, splits});
  if (!partial_sums) return;
  launch(add_splits<T>, Grid::of_items(outputs), queue,
         Splits{layer.output, partial_sums, int(splits), outputs, layer.output.strides.channel,
                problem.filters});
}

}  // namespace onnxshift::gpu
