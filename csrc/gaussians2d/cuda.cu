// The rasteriser of 2D Gaussians on CUDA. Forward, a warp owns an 8 x 8 patch and adds its Gaussians in their
// sorted order; a block takes an overloaded patch. Backward, a thread group owns a Gaussian. No float is
// added atomically and nothing is read back, so both are deterministic and can be captured in a CUDA graph.
#include "core/loose_grid.cuh"
#include "core/overloaded_patches.cuh"
#include "core/radix_sort.cuh"
#include "gaussians2d/op.h"
#include "gaussians2d/traversal.cuh"

namespace rk::gaussians2d {

using namespace cuda;

namespace {

constexpr int kPatchShift = 3, kPatchSize = 1 << kPatchShift;
constexpr int kWarpsPerBlock = kBlockSize / kWarpSize, kOverloadedPatchWarps = 24;

// The coarsest levels of the grid that a warp, and 8 lanes, serve backward: boxes up to 65 and 33 pixels.
constexpr int kLastWarpLevel = 2, kLastSmallLevel = 1;

// Widens the tests that only skip work, so that rounding leaves the decision to q <= cutoff².
constexpr float kSlack = 1.001f;

struct alignas(8) Entry {
  Ellipse ellipse;
  int gaussian;
};

// The Gaussians in sorted order, which both passes read.
struct SortedGaussians {
  static_assert(sizeof(PixelBox) + sizeof(Entry) == kSavedWordsCuda * sizeof(int));

  PixelBox* boxes;  // empty for those that are culled
  Entry* entries;
  int* ends;  // of the large ones, and of the medium ones

  SortedGaussians(const Inputs& in, const int* saved)
      : boxes(reinterpret_cast<PixelBox*>(const_cast<int*>(saved))),
        entries(reinterpret_cast<Entry*>(boxes + in.primitives())),
        ends(reinterpret_cast<int*>(entries + in.primitives())) {}
};

RK_HD Tiling patch_tiling(const Inputs& in) { return {in.width, in.height, kPatchSize, kPatchSize}; }

// The Gaussians, binned into a loose grid.
struct GridIndex {
  LooseGrid grid;
  int* starts;  // of each cell's Gaussians
  KeyIdArrays order;
  CudaRadixSort sort;
  OverloadedPatches overloaded_patches;

  GridIndex(Arena& arena, const Inputs& in)
      : grid(in.width, in.height, in.images, kPatchShift),
        starts(arena.allocate<int>(grid.keys())),
        order(KeyIdArrays::allocate(arena, in.primitives())),
        sort(arena, in.primitives(), 0, std::bit_width(unsigned(grid.keys())), order),
        overloaded_patches(arena, in.images * patch_tiling(in).count()) {}
};

__global__ void __launch_bounds__(kBlockSize)
    write_keys(Inputs in, const __grid_constant__ LooseGrid grid, uint32_t* keys, RadixDigits digits,
               LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  histogram.clear();
  for (int64_t n = thread_index(); n < in.primitives(); n += gridDim.x * kBlockSize) {
    histogram.add(digits, keys[n] = grid.key(int(n) / in.count, in.visible_footprint(int(n)).box));
  }
  histogram.flush(lookback);
}

// Finds where each cell starts, and writes the sorted Gaussians: a thread for each cell, then one for each
// Gaussian.
__global__ void write_sorted(Inputs in, const __grid_constant__ GridIndex index, SortedGaussians sorted) {
  const int64_t k = thread_index() - index.grid.keys();
  if (k < 0) {
    const int cell = int(thread_index()),
              start = index.starts[cell] = lower_bound(cell, index.order.keys, in.primitives());
    if (cell == index.grid.first_key(kLastWarpLevel)) sorted.ends[0] = start;
    if (cell == index.grid.first_key(kLastSmallLevel)) sorted.ends[1] = start;
  } else if (k < in.primitives()) {
    const int n = index.order.ids[k];
    const Footprint footprint = in.footprint(n);
    sorted.boxes[k] = index.order.keys[k] == index.grid.keys() - 1 ? PixelBox::none() : footprint.box;
    sorted.entries[k] = {footprint.ellipse, n};
  }
}

// A Gaussian that touches the patch, centred relative to it.
template <int C>
struct alignas(16) Hit {
  Ellipse ellipse;
  float color[C];
};

// A bit for each column of the patch that the box covers, then one for each row.
__device__ unsigned coverage_bits(const PixelBox& box) {
  const auto bits = [](int first, int last) { return (2u << last) - (1u << first); };
  return bits(box.left, box.right) | bits(box.top, box.bottom) << kPatchSize;
}

// False if the patch lies wholly to one side of the ellipse, as it often does of a slanted one.
__device__ bool crosses_patch(const Ellipse& e, float cutoff) {
  constexpr float kMiddle = 0.5f * (kPatchSize - 1);
  const float u = e.a * (kMiddle - e.x) + e.b * (kMiddle - e.y);
  return !(fabsf(u) > kSlack * (cutoff + kMiddle * (e.a + fabsf(e.b))));
}

// A lane's two neighbouring pixels.
template <int C>
struct PixelPair {
  float sums[2][C];
};

// A warp's shared memory. The warp tests 32 candidates at a time, a lane each, queues the hits here, and then
// all lanes add them.
template <int C, bool kWindowed>
class SharedStorage {
 public:
  __device__ PixelPair<C> add_all(const Inputs& in, const SortedGaussians& sorted,
                                  const GridCandidates& candidates, const PixelBox& patch,
                                  int first_channel) {
    PixelPair<C> pixels = {};
    for (int first = 0, size = candidates.size(); first < size; first += kWarpSize) {
      const int candidate = first + lane_id();
      const int count = enqueue(in, sorted, candidates[candidate], candidate < size, patch, first_channel);
      __syncwarp();
      for (int slot = 0; slot < count; ++slot) add(slot, in.cutoff * in.cutoff, pixels);
      __syncwarp();
    }
    return pixels;
  }

  // Writes the patch a row at a time. `out` is the image's first value of these channels.
  __device__ void store(const Inputs& in, const PixelBox& patch, const PixelPair<C>& pixels, float* out) {
    static_assert(sizeof(Hit<C>) >= sizeof pixels);
    float* staged = reinterpret_cast<float*>(hits_);
    for (int k = 0; k < 2 * C; ++k) staged[lane_id() * 2 * C + k] = pixels.sums[k / C][k % C];
    __syncwarp();
    const int x = lane_id() / C, channel = lane_id() % C;
    float* column = out + (int64_t(patch.top) * in.width + patch.left + x) * in.channels + channel;
    for (int y = 0; y < kPatchSize && y < patch.height() && x < patch.width(); ++y) {
      column[y * (int64_t(in.width) * in.channels)] = staged[y * kPatchSize * C + lane_id()];
    }
    __syncwarp();
  }

 private:
  // Queues the lanes' candidates that touch the patch, and returns their number.
  __device__ int enqueue(const Inputs& in, const SortedGaussians& sorted, int k, bool present,
                         const PixelBox& patch, int first_channel) {
    const PixelBox box = present ? sorted.boxes[k] : PixelBox::none(), clipped = box.clipped_to(patch);
    bool touches = !clipped.empty();
    Entry entry;
    if (touches) {
      entry = sorted.entries[k];
      entry.ellipse.x += float(box.left - patch.left);
      entry.ellipse.y += float(box.top - patch.top);
      touches = crosses_patch(entry.ellipse, in.cutoff);
    }
    const unsigned touching = warp_ballot(touches);
    if (touches) {
      const int slot = __popc(touching & lanemask_lt());
      Hit<C> hit = {entry.ellipse};
      for (int c = 0; c < C; ++c) hit.color[c] = in.color(entry.gaussian)[first_channel + c];
      hits_[slot] = hit;
      if (kWindowed) windows_[slot] = coverage_bits(clipped.translated(-patch.left, -patch.top));
    }
    return __popc(touching);
  }

  __device__ void add(int slot, float limit, PixelPair<C>& pixels) const {
    const int column = 2 * lane_id() % kPatchSize, row = 2 * lane_id() / kPatchSize;
    const Hit<C> hit = hits_[slot];
    const Ellipse& e = hit.ellipse;
    const float dy = float(row) - e.y, v = e.c * dy, shear = e.b * dy;
    for (int p = 0; p < 2; ++p) {
      const unsigned pixel_bits = coverage_bits({column + p, row, column + p, row});
      const float u = fmaf(e.a, float(column + p) - e.x, shear), q = fmaf(u, u, v * v);
      const bool in_window = !kWindowed || (windows_[slot] & pixel_bits) == pixel_bits;
      const float weight = q <= limit && in_window ? falloff(q) : 0.f;
      for (int c = 0; c < C; ++c) pixels.sums[p][c] += weight * hit.color[c];
    }
  }

  Hit<C> hits_[kWarpSize];
  unsigned windows_[kWarpSize];
};

template <int C, bool kWindowed>
__global__ void __launch_bounds__(kBlockSize)
    rasterize_fwd_kernel(Inputs in, const __grid_constant__ GridIndex index, SortedGaussians sorted,
                         int first_channel, float* out) {
  __shared__ SharedStorage<C, kWindowed> warp_storage[kWarpsPerBlock];
  const int warp = threadIdx.x / kWarpSize, task = blockIdx.x * kWarpsPerBlock + warp;
  const Tiling patches = patch_tiling(in);
  const int image = task / patches.count();
  if (image >= in.images) return;
  const PixelBox patch = patches.tile(task % patches.count());
  const GridCandidates candidates(index.grid, index.starts, image, patch);
  if (index.overloaded_patches.mark(task, candidates.size(), in.primitives())) return;
  const PixelPair<C> pixels = warp_storage[warp].add_all(in, sorted, candidates, patch, first_channel);
  warp_storage[warp].store(in, patch, pixels, out + image * in.pixels() * in.channels + first_channel);
}

template <int C, bool kWindowed>
__global__ void __launch_bounds__(kOverloadedPatchWarps* kWarpSize)
    render_overloaded_patches(Inputs in, const __grid_constant__ GridIndex index, SortedGaussians sorted,
                              int first_channel, float* out) {
  __shared__ SharedStorage<C, kWindowed> warp_storage[kOverloadedPatchWarps];
  __shared__ PixelPair<C> merge_storage[kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  const Tiling patches = patch_tiling(in);
  index.overloaded_patches.for_each([&](int task) {
    const int image = task / patches.count();
    const PixelBox patch = patches.tile(task % patches.count());
    const GridCandidates slice = GridCandidates(index.grid, index.starts, image, patch).warp_slice();
    PixelPair<C> pixels = warp_storage[warp].add_all(in, sorted, slice, patch, first_channel);
    merge_warps(pixels, merge_storage, [](PixelPair<C>& total, const PixelPair<C>& part) {
      for (int k = 0; k < 2 * C; ++k) total.sums[k / C][k % C] += part.sums[k / C][k % C];
    });
    if (warp == 0)
      warp_storage[warp].store(in, patch, pixels, out + image * in.pixels() * in.channels + first_channel);
  });
}

template <int C>
struct PixelGradient {
  float values[C];
};

// The backward pass. With `kAllChannels`, these C channels are all that a pixel has, and its neighbours lie
// at constant offsets.
template <int C, bool kAllChannels>
__global__ void __launch_bounds__(kBlockSize, 4)
    rasterize_bwd_kernel(Inputs in, const float* __restrict__ grad_image, SortedGaussians sorted,
                         int first_channel, Gradients out) {
  const float limit = in.cutoff * in.cutoff;
  for_each_thread_group(gridDim.x, sorted.ends[0], sorted.ends[1], in.primitives(), [&](auto group, int k) {
    const PixelBox box = sorted.boxes[vmax(k, 0)];
    const Entry entry = sorted.entries[vmax(k, 0)];
    const int n = entry.gaussian;
    float color[C], sums[kSums<C>] = {};
    for (int c = 0; c < C; ++c) color[c] = in.color(n)[first_channel + c];
    if (k >= 0 && !box.empty()) {
      const int image = in.images > 1 ? n / in.count : 0;
      const int channels = kAllChannels ? C : in.channels;
      const float* corner = grad_image +
                            (image * in.pixels() + int64_t(box.top) * in.width + box.left) * channels +
                            first_channel;
      const auto read = [&](int x, int y, int ahead) {
        const float* pixel = corner + (int64_t(y) * in.width + x) * channels;
        PixelGradient<C> gradient;
        for (int c = 0; c < C; ++c) gradient.values[c] = __ldg(pixel + ahead * channels + c);
        return gradient;
      };
      const auto add = [&](const PixelGradient<C>& gradient, float u, float v, float q) {
        add_pixel<C>(sums, color, u, v, q <= limit ? falloff(q) : 0.f, gradient.values);
      };
      const PixelBox local = box.translated(-box.left, -box.top);
      gather(group, entry.ellipse, kSlack * in.cutoff, local, read, add);
      if (!all_finite<C>(sums)) {
        for (float& sum : sums) sum = 0.f;
        gather(group, entry.ellipse, kSlack * in.cutoff, local, read,
               [&](PixelGradient<C> gradient, float u, float v, float q) {
                 for (float& value : gradient.values) value = masked_gradient(value, q, in.cutoff);
                 add(gradient, u, v, q);
               });
      }
    }
#pragma unroll
    for (int first = 0; first < kSums<C>; first += kSubwarpSize)
      group.all_gather(group.reduce_scatter(sums + first), sums + first);
    if (k >= 0 && group.rank() == 0) in.store_gradient<C>(n, !box.empty(), sums, first_channel, out);
  });
}

}  // namespace

template <>
size_t Kernels<Cuda>::forward_bytes(const Inputs& in) const {
  return arena_bytes<GridIndex>(in);
}

template <>
void Kernels<Cuda>::forward(const Inputs& in, void* scratch, float* image, int* saved) const {
  const Stream stream(device);
  Arena arena(scratch);
  const GridIndex index(arena, in);
  const SortedGaussians sorted(in, saved);
  const CudaRadixSort& sort = index.sort;
  sort.clear(stream);
  stream.launch(write_keys, vmin(in.primitives(), kHistogramThreads), in, index.grid, sort.input().keys,
                sort.digits, sort.lookback);
  sort.run(stream, true);
  stream.launch(write_sorted, int64_t(index.grid.keys()) + in.primitives(), in, index, sorted);
  const int64_t patches = int64_t(in.images) * patch_tiling(in).count();
  const bool windowed = std::isfinite(in.window);
  for_each_channel_group(in.channels, [&](auto channels, int first) {
    constexpr int C = channels.value;
    stream.launch(windowed ? rasterize_fwd_kernel<C, true> : rasterize_fwd_kernel<C, false>,
                  patches * kWarpSize, in, index, sorted, first, image);
    stream.launch_blocks(windowed ? render_overloaded_patches<C, true> : render_overloaded_patches<C, false>,
                         index.overloaded_patches.blocks(in.count), kOverloadedPatchWarps * kWarpSize, in,
                         index, sorted, first, image);
  });
}

template <>
size_t Kernels<Cuda>::backward_bytes(const Inputs&) const {
  return 0;
}

template <>
void Kernels<Cuda>::backward(const Inputs& in, void*, const float* grad_image, const int* saved,
                             const Gradients& out) const {
  const Stream stream(device);
  for_each_channel_group(in.channels, [&](auto channels, int first) {
    constexpr int C = channels.value;
    stream.launch_blocks(in.channels == C ? rasterize_bwd_kernel<C, true> : rasterize_bwd_kernel<C, false>,
                         blocks_for_groups(in.primitives(), kBlockSize), kBlockSize, in, grad_image,
                         SortedGaussians(in, saved), first, out);
  });
}

}  // namespace rk::gaussians2d
