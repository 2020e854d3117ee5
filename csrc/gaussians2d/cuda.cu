// The op on CUDA. Forward, a warp owns an 8 x 8 patch and adds its Gaussians in their sorted order. Backward,
// a team of threads owns a Gaussian. There are no atomics and nothing is read back, so both repeat bit for
// bit and can be captured in a graph.
#include "core/buckets.h"
#include "core/grid.cuh"
#include "gaussians2d/op.h"
#include "gaussians2d/walk.cuh"

namespace rk::gaussians2d::cuda {
namespace {

constexpr int kPatchShift = 3, kPatch = 1 << kPatchShift;
constexpr int kWarpsPerBlock = kBlock / kWarp;

// The coarsest levels of the grid that a warp, and 8 lanes, serve backward: boxes up to 65 and 33 pixels.
constexpr int kLastWarpLevel = 2, kLastSmallLevel = 1;

// Widens the tests that only skip work, so that rounding leaves the decision to q <= cutoff².
constexpr float kSlack = 1.001f;

struct alignas(8) Entry {
  Ellipse ellipse;
  int gaussian;
};

// The Gaussians in sorted order.
struct Sorted {
  const int* starts;
  Box* boxes;
  Entry* entries;
};

struct Index {
  Grid grid;
  CudaBuckets buckets;
  int* keys;
  Sorted sorted;

  Index(Arena& arena, const Inputs& in)
      : grid(in.width, in.height, in.batch, kPatchShift),
        buckets(arena, grid.keys(), in.total()),
        keys(arena.take<int>(in.total())),
        sorted{buckets.starts, arena.take<Box>(in.total()), arena.take<Entry>(in.total())} {}
};

__global__ void write_keys(Inputs in, const __grid_constant__ Grid grid, int* keys) {
  const int64_t n = thread_index();
  if (n >= in.total()) return;
  keys[n] = grid.key(int(n) / in.count, in.drawn_footprint(int(n)).box);
}

__global__ void write_sorted(Inputs in, const __grid_constant__ Grid grid, int* order, Sorted sorted) {
  const int64_t k = thread_index();
  if (k == 0) {
    order[in.total()] = sorted.starts[grid.first_key(kLastWarpLevel)];
    order[in.total() + 1] = sorted.starts[grid.first_key(kLastSmallLevel)];
  }
  if (k >= in.total()) return;
  const Footprint footprint = in.footprint(order[k]);
  sorted.boxes[k] = footprint.box;
  sorted.entries[k] = {footprint.ellipse, order[k]};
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

// Writes the patch in whole rows, by way of shared memory.
template <int C>
__device__ void store_patch(const Inputs& in, const Box& patch, const float (&sums)[2][C], float* staged,
                            float* out) {
  for (int k = 0; k < 2 * C; ++k) staged[lane_index() * 2 * C + k] = sums[k / C][k % C];
  __syncwarp();
  for (int k = 0; k < 2 * C; ++k) {
    const int value = k * kWarp + lane_index();
    const int x = patch.left + value / C % kPatch, y = patch.top + value / (C * kPatch);
    if (x <= patch.right && y <= patch.bottom) {
      out[(int64_t(y) * in.width + x) * in.channels + value % C] = staged[value];
    }
  }
}

// A lane owns two neighbouring pixels. The warp tests 32 candidates at a time, a lane each, queues the hits
// in shared memory, and then all lanes add them.
template <int C, bool kWindowed>
__global__ void __launch_bounds__(kBlock)
    draw(Inputs in, const __grid_constant__ Grid grid, Sorted sorted, int first_channel, float* out) {
  __shared__ Hit<C> queues[kWarpsPerBlock][kWarp];
  __shared__ unsigned windows[kWarpsPerBlock][kWarp];
  static_assert(sizeof(Hit<C>) >= 2 * C * sizeof(float), "store_patch reuses the queue");
  const int warp = threadIdx.x / kWarp, task = blockIdx.x * kWarpsPerBlock + warp;
  const Tiling patches = {in.width, in.height, kPatch, kPatch};
  const int picture = task / patches.count();
  if (picture >= in.batch) return;
  const Box patch = patches.tile(task % patches.count());
  const int column = 2 * lane_index() % kPatch, row = 2 * lane_index() / kPatch;
  const unsigned my_bits[2] = {coverage_bits({column, row, column, row}),
                               coverage_bits({column + 1, row, column + 1, row})};
  const float limit = in.cutoff * in.cutoff;

  float sums[2][C] = {};
  const Candidates candidates(grid, sorted.starts, picture, patch);
  for (int first = 0, size = candidates.size(); first < size; first += kWarp) {
    const int item = first + lane_index(), k = candidates[item];
    const Box box = item < size ? sorted.boxes[k] : Box::none(), shared = box.within(patch);
    bool touches = !shared.empty();
    Entry entry;
    if (touches) {
      entry = sorted.entries[k];
      entry.ellipse.x += float(box.left - patch.left);
      entry.ellipse.y += float(box.top - patch.top);
      touches = crosses_patch(entry.ellipse, in.cutoff);
    }
    const unsigned hits = __ballot_sync(kAllLanes, touches);
    if (touches) {
      const int slot = __popc(hits & ((1u << lane_index()) - 1));
      Hit<C> hit = {entry.ellipse};
      for (int c = 0; c < C; ++c) hit.color[c] = in.color(entry.gaussian)[first_channel + c];
      queues[warp][slot] = hit;
      if (kWindowed) windows[warp][slot] = coverage_bits(shared.moved(-patch.left, -patch.top));
    }
    __syncwarp();
    for (int slot = 0, count = __popc(hits); slot < count; ++slot) {
      const Hit<C> hit = queues[warp][slot];
      const Ellipse& e = hit.ellipse;
      const float dy = float(row) - e.y, v = e.c * dy, shear = e.b * dy;
      for (int p = 0; p < 2; ++p) {
        const float u = fmaf(e.a, float(column + p) - e.x, shear), q = fmaf(u, u, v * v);
        const bool in_window = !kWindowed || (windows[warp][slot] & my_bits[p]) == my_bits[p];
        const float weight = q <= limit && in_window ? falloff(q) : 0.f;
        for (int c = 0; c < C; ++c) sums[p][c] += weight * hit.color[c];
      }
    }
    __syncwarp();
  }
  store_patch(in, patch, sums, reinterpret_cast<float*>(queues[warp]),
              out + picture * in.pixels() * in.channels + first_channel);
}

template <int C>
struct Channels {
  float values[C];
};

template <int C>
__global__ void __launch_bounds__(kBlock, 4)
    differentiate(Inputs in, const float* __restrict__ grad_picture, const int* order, int first_channel,
                  Gradients out) {
  const float limit = in.cutoff * in.cutoff;
  for_each_team(gridDim.x, order[in.total()], order[in.total() + 1], in.total(), [&](auto team, int k) {
    const int n = order[greater(k, 0)];
    const auto [box, ellipse] = in.drawn_footprint(n);
    float color[C], sums[kSums<C>] = {};
    for (int c = 0; c < C; ++c) color[c] = in.color(n)[first_channel + c];
    if (k >= 0 && !box.empty()) {
      const int64_t corner = n / in.count * in.pixels() + int64_t(box.top) * in.width + box.left;
      const float* pixels = grad_picture + corner * in.channels + first_channel;
      const auto read = [&](int x, int y) {
        Channels<C> gradient;
        for (int c = 0; c < C; ++c)
          gradient.values[c] = __ldg(pixels + (int64_t(y) * in.width + x) * in.channels + c);
        return gradient;
      };
      const auto add = [&](const Channels<C>& gradient, float u, float v, float q) {
        if (q <= limit) add_pixel<C>(sums, color, u, v, falloff(q), gradient.values);
      };
      gather(team, ellipse, kSlack * in.cutoff, box.moved(-box.left, -box.top), read, add);
    }
#pragma unroll
    for (int first = 0; first < kSums<C>; first += kOctet) team.share(team.total(sums + first), sums + first);
    if (k >= 0 && team.rank() == 0) in.store_gradient<C>(n, !box.empty(), sums, first_channel, out);
  });
}

}  // namespace

size_t forward_bytes(const Device& device, const Inputs& in) {
  const Stream stream(device);
  Arena arena;
  const Index index(arena, in);
  return arena.used();
}

void forward(const Device& device, const Inputs& in, void* workspace, float* picture, int* order) {
  const Stream stream(device);
  Arena arena(workspace);
  const Index index(arena, in);
  stream.launch(write_keys, in.total(), in, index.grid, index.keys);
  index.buckets.sort(stream, index.keys, in.total(), order);
  stream.launch(write_sorted, greater(in.total(), 1), in, index.grid, order, index.sorted);
  const int64_t patches = int64_t(in.batch) * Tiling{in.width, in.height, kPatch, kPatch}.count();
  for_each_channel_group(in.channels, [&](auto channels, int first) {
    constexpr int C = channels.value;
    const auto kernel = std::isfinite(in.window) ? draw<C, true> : draw<C, false>;
    stream.launch(kernel, patches * kWarp, in, index.grid, index.sorted, first, picture);
  });
}

void backward(const Device& device, const Inputs& in, const float* grad_picture, const int* order,
              const Gradients& out) {
  const Stream stream(device);
  for_each_channel_group(in.channels, [&](auto channels, int first) {
    stream.launch_blocks(differentiate<channels.value>, blocks_for_teams(in.total(), kBlock), kBlock, in,
                         grad_picture, order, first, out);
  });
}

}  // namespace rk::gaussians2d::cuda
