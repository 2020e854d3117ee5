// The op on CUDA. Forward, a warp owns an 8 x 8 patch and adds its Gaussians in their sorted order; a block
// takes a crowded one. Backward, a team of threads owns a Gaussian. No float is added atomically and nothing
// is read back, so both repeat bit for bit and can be captured in a graph.
#include "core/loose_grid.cuh"
#include "core/overloaded_patches.cuh"
#include "core/radix_sort.cuh"
#include "gaussians2d/op.h"
#include "gaussians2d/traversal.cuh"

namespace rk::gaussians2d {

using namespace cuda;

namespace {

constexpr int kPatchShift = 3, kPatch = 1 << kPatchShift;
constexpr int kWarpsPerBlock = kBlock / kWarp, kCrowdWarps = 24;

// The coarsest levels of the grid that a warp, and 8 lanes, serve backward: boxes up to 65 and 33 pixels.
constexpr int kLastWarpLevel = 2, kLastSmallLevel = 1;

// Widens the tests that only skip work, so that rounding leaves the decision to q <= cutoff².
constexpr float kSlack = 1.001f;

struct alignas(8) Entry {
  Ellipse ellipse;
  int gaussian;
};

// The Gaussians in sorted order, which both passes read.
struct Sorted {
  static_assert(sizeof(Box) + sizeof(Entry) == kKeptOnCuda * sizeof(int));

  Box* boxes;  // empty for those that are not drawn
  Entry* entries;
  int* ends;  // of the large ones, and of the middling ones

  Sorted(const Inputs& in, const int* kept)
      : boxes(reinterpret_cast<Box*>(const_cast<int*>(kept))),
        entries(reinterpret_cast<Entry*>(boxes + in.items())),
        ends(reinterpret_cast<int*>(entries + in.items())) {}
};

RK_HD Tiling patches_of(const Inputs& in) { return {in.width, in.height, kPatch, kPatch}; }

struct Index {
  Grid grid;
  int* starts;  // of each cell's Gaussians
  KeyedItems order;
  CudaSort sort;
  Crowds crowds;

  Index(Arena& arena, const Inputs& in)
      : grid(in.width, in.height, in.pictures, kPatchShift),
        starts(arena.take<int>(grid.keys())),
        order(KeyedItems::take(arena, in.items())),
        sort(arena, in.items(), 0, std::bit_width(unsigned(grid.keys())), order),
        crowds(arena, in.pictures * patches_of(in).count()) {}
};

__global__ void __launch_bounds__(kBlock) write_keys(Inputs in, const __grid_constant__ Grid grid,
                                                     uint32_t* keys, Digits digits, SortLedger* ledger) {
  __shared__ DigitCounter counter;
  counter.clear();
  for (int64_t n = thread_index(); n < in.items(); n += gridDim.x * kBlock) {
    counter.add(digits, keys[n] = grid.key(int(n) / in.count, in.drawn_footprint(int(n)).box));
  }
  counter.hand_in(ledger);
}

// A thread for each cell, and then one for each Gaussian.
__global__ void write_sorted(Inputs in, const __grid_constant__ Index index, Sorted sorted) {
  const int64_t k = thread_index() - index.grid.keys();
  if (k < 0) {
    const int cell = int(thread_index()),
              start = index.starts[cell] = start_of(cell, index.order.keys, in.items());
    if (cell == index.grid.first_key(kLastWarpLevel)) sorted.ends[0] = start;
    if (cell == index.grid.first_key(kLastSmallLevel)) sorted.ends[1] = start;
  } else if (k < in.items()) {
    const int n = index.order.items[k];
    const Footprint footprint = in.footprint(n);
    sorted.boxes[k] = index.order.keys[k] == index.grid.keys() - 1 ? Box::none() : footprint.box;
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
__device__ unsigned coverage_bits(const Box& box) {
  const auto bits = [](int first, int last) { return (2u << last) - (1u << first); };
  return bits(box.left, box.right) | bits(box.top, box.bottom) << kPatch;
}

// False if the patch lies wholly to one side of the ellipse, as it often does of a slanted one.
__device__ bool crosses_patch(const Ellipse& e, float cutoff) {
  constexpr float kMiddle = 0.5f * (kPatch - 1);
  const float u = e.a * (kMiddle - e.x) + e.b * (kMiddle - e.y);
  return !(fabsf(u) > kSlack * (cutoff + kMiddle * (e.a + fabsf(e.b))));
}

// A lane's two neighbouring pixels.
template <int C>
struct PixelPair {
  float sums[2][C];
};

// A warp's shared memory. It tests 32 candidates at a time, a lane each, queues the hits here, and then all
// lanes add them.
template <int C, bool kWindowed>
class Desk {
 public:
  __device__ PixelPair<C> add_all(const Inputs& in, const Sorted& sorted, const Candidates& candidates,
                                  const Box& patch, int first_channel) {
    PixelPair<C> pixels = {};
    for (int first = 0, size = candidates.size(); first < size; first += kWarp) {
      const int item = first + lane_index();
      const int count = enqueue(in, sorted, candidates[item], item < size, patch, first_channel);
      __syncwarp();
      for (int slot = 0; slot < count; ++slot) add(slot, in.cutoff * in.cutoff, pixels);
      __syncwarp();
    }
    return pixels;
  }

  // Writes the patch a row at a time. `out` is the picture's first value of these channels.
  __device__ void store(const Inputs& in, const Box& patch, const PixelPair<C>& pixels, float* out) {
    static_assert(sizeof(Hit<C>) >= sizeof pixels);
    float* staged = reinterpret_cast<float*>(hits_);
    for (int k = 0; k < 2 * C; ++k) staged[lane_index() * 2 * C + k] = pixels.sums[k / C][k % C];
    __syncwarp();
    const int x = lane_index() / C, channel = lane_index() % C;
    float* column = out + (int64_t(patch.top) * in.width + patch.left + x) * in.channels + channel;
    for (int y = 0; y < kPatch && y < patch.height() && x < patch.width(); ++y) {
      column[y * (int64_t(in.width) * in.channels)] = staged[y * kPatch * C + lane_index()];
    }
    __syncwarp();
  }

 private:
  // Returns how many of the lanes' candidates touch the patch.
  __device__ int enqueue(const Inputs& in, const Sorted& sorted, int k, bool present, const Box& patch,
                         int first_channel) {
    const Box box = present ? sorted.boxes[k] : Box::none(), shared = box.within(patch);
    bool touches = !shared.empty();
    Entry entry;
    if (touches) {
      entry = sorted.entries[k];
      entry.ellipse.x += float(box.left - patch.left);
      entry.ellipse.y += float(box.top - patch.top);
      touches = crosses_patch(entry.ellipse, in.cutoff);
    }
    const unsigned touching = lanes_where(touches);
    if (touches) {
      const int slot = __popc(touching & lanes_below());
      Hit<C> hit = {entry.ellipse};
      for (int c = 0; c < C; ++c) hit.color[c] = in.color(entry.gaussian)[first_channel + c];
      hits_[slot] = hit;
      if (kWindowed) windows_[slot] = coverage_bits(shared.moved(-patch.left, -patch.top));
    }
    return __popc(touching);
  }

  __device__ void add(int slot, float limit, PixelPair<C>& pixels) const {
    const int column = 2 * lane_index() % kPatch, row = 2 * lane_index() / kPatch;
    const Hit<C> hit = hits_[slot];
    const Ellipse& e = hit.ellipse;
    const float dy = float(row) - e.y, v = e.c * dy, shear = e.b * dy;
    for (int p = 0; p < 2; ++p) {
      const unsigned mine = coverage_bits({column + p, row, column + p, row});
      const float u = fmaf(e.a, float(column + p) - e.x, shear), q = fmaf(u, u, v * v);
      const bool in_window = !kWindowed || (windows_[slot] & mine) == mine;
      const float weight = q <= limit && in_window ? falloff(q) : 0.f;
      for (int c = 0; c < C; ++c) pixels.sums[p][c] += weight * hit.color[c];
    }
  }

  Hit<C> hits_[kWarp];
  unsigned windows_[kWarp];
};

template <int C, bool kWindowed>
__global__ void __launch_bounds__(kBlock)
    draw(Inputs in, const __grid_constant__ Index index, Sorted sorted, int first_channel, float* out) {
  __shared__ Desk<C, kWindowed> desks[kWarpsPerBlock];
  const int warp = threadIdx.x / kWarp, task = blockIdx.x * kWarpsPerBlock + warp;
  const Tiling patches = patches_of(in);
  const int picture = task / patches.count();
  if (picture >= in.pictures) return;
  const Box patch = patches.tile(task % patches.count());
  const Candidates candidates(index.grid, index.starts, picture, patch);
  if (index.crowds.mark(task, candidates.size(), in.items())) return;
  const PixelPair<C> pixels = desks[warp].add_all(in, sorted, candidates, patch, first_channel);
  desks[warp].store(in, patch, pixels, out + picture * in.pixels() * in.channels + first_channel);
}

template <int C, bool kWindowed>
__global__ void __launch_bounds__(kCrowdWarps* kWarp)
    draw_crowds(Inputs in, const __grid_constant__ Index index, Sorted sorted, int first_channel,
                float* out) {
  __shared__ Desk<C, kWindowed> desks[kCrowdWarps];
  __shared__ PixelPair<C> handed[kWarp];
  const int warp = threadIdx.x / kWarp;
  const Tiling patches = patches_of(in);
  index.crowds.for_each([&](int task) {
    const int picture = task / patches.count();
    const Box patch = patches.tile(task % patches.count());
    const Candidates share = Candidates(index.grid, index.starts, picture, patch).share();
    PixelPair<C> pixels = desks[warp].add_all(in, sorted, share, patch, first_channel);
    merge_warps(pixels, handed, [](PixelPair<C>& total, const PixelPair<C>& part) {
      for (int k = 0; k < 2 * C; ++k) total.sums[k / C][k % C] += part.sums[k / C][k % C];
    });
    if (warp == 0)
      desks[warp].store(in, patch, pixels, out + picture * in.pixels() * in.channels + first_channel);
  });
}

template <int C>
struct PixelGradient {
  float values[C];
};

// With `kWhole`, these C channels are all that a pixel has, and its neighbours lie at constant offsets.
template <int C, bool kWhole>
__global__ void __launch_bounds__(kBlock, 4) differentiate(Inputs in, const float* __restrict__ grad_picture,
                                                           Sorted sorted, int first_channel, Gradients out) {
  const float limit = in.cutoff * in.cutoff;
  for_each_team(gridDim.x, sorted.ends[0], sorted.ends[1], in.items(), [&](auto team, int k) {
    const Box box = sorted.boxes[greater(k, 0)];
    const Entry entry = sorted.entries[greater(k, 0)];
    const int n = entry.gaussian;
    float color[C], sums[kSums<C>] = {};
    for (int c = 0; c < C; ++c) color[c] = in.color(n)[first_channel + c];
    if (k >= 0 && !box.empty()) {
      const int picture = in.pictures > 1 ? n / in.count : 0;
      const int channels = kWhole ? C : in.channels;
      const float* corner = grad_picture +
                            (picture * in.pixels() + int64_t(box.top) * in.width + box.left) * channels +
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
      const Box local = box.moved(-box.left, -box.top);
      gather(team, entry.ellipse, kSlack * in.cutoff, local, read, add);
      if (!all_finite<C>(sums)) {
        for (float& sum : sums) sum = 0.f;
        gather(team, entry.ellipse, kSlack * in.cutoff, local, read,
               [&](PixelGradient<C> gradient, float u, float v, float q) {
                 for (float& value : gradient.values) value = masked_gradient(value, q, in.cutoff);
                 add(gradient, u, v, q);
               });
      }
    }
#pragma unroll
    for (int first = 0; first < kSums<C>; first += kOctet) team.share(team.total(sums + first), sums + first);
    if (k >= 0 && team.rank() == 0) in.store_gradient<C>(n, !box.empty(), sums, first_channel, out);
  });
}

}  // namespace

template <>
size_t Kernels<Cuda>::forward_bytes(const Inputs& in) const {
  return bytes_of<Index>(in);
}

template <>
void Kernels<Cuda>::forward(const Inputs& in, void* scratch, float* picture, int* kept) const {
  const Stream stream(device);
  Arena arena(scratch);
  const Index index(arena, in);
  const Sorted sorted(in, kept);
  const CudaSort& sort = index.sort;
  sort.clear(stream);
  stream.launch(write_keys, lesser(in.items(), kCountingThreads), in, index.grid, sort.input().keys,
                sort.digits, sort.ledger);
  sort.run(stream, true);
  stream.launch(write_sorted, int64_t(index.grid.keys()) + in.items(), in, index, sorted);
  const int64_t patches = int64_t(in.pictures) * patches_of(in).count();
  const bool windowed = std::isfinite(in.window);
  for_each_channel_group(in.channels, [&](auto channels, int first) {
    constexpr int C = channels.value;
    stream.launch(windowed ? draw<C, true> : draw<C, false>, patches * kWarp, in, index, sorted, first,
                  picture);
    stream.launch_blocks(windowed ? draw_crowds<C, true> : draw_crowds<C, false>,
                         index.crowds.blocks(in.count), kCrowdWarps * kWarp, in, index, sorted, first,
                         picture);
  });
}

template <>
size_t Kernels<Cuda>::backward_bytes(const Inputs&) const {
  return 0;
}

template <>
void Kernels<Cuda>::backward(const Inputs& in, void*, const float* grad_picture, const int* kept,
                             const Gradients& out) const {
  const Stream stream(device);
  for_each_channel_group(in.channels, [&](auto channels, int first) {
    constexpr int C = channels.value;
    stream.launch_blocks(in.channels == C ? differentiate<C, true> : differentiate<C, false>,
                         blocks_for_teams(in.items(), kBlock), kBlock, in, grad_picture, Sorted(in, kept),
                         first, out);
  });
}

}  // namespace rk::gaussians2d
