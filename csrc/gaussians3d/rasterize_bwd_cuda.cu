// The backward pass of blending. A warp takes a few layers at a time through two phases.
//
// First each lane takes the layers out of its own pixels, and leaves their shares in a table. Then the table
// is read the other way: a few lanes take each layer, and sum its shares over their rows of the patch.
// Summing across the warp for each layer instead would take more instructions than all the rest.
#include "core/accumulate.cuh"
#include "gaussians3d/patch.cuh"

namespace rk::gaussians3d {

using namespace cuda;

namespace {

constexpr int kBackwardWarps = 2;
constexpr int kLanesPerLayer = 2, kRound = kWarpSize / kLanesPerLayer,
              kRowsPerLane = kPatchSize / kLanesPerLayer;
constexpr int kPixelsPerPart = kRowsPerLane * kPatchSize;

struct alignas(16) SharePair {
  Share<float> of[kPixelsPerLane];
};

template <int C>
struct alignas(16) Upstream {
  float values[C + 1];
};

// A warp's shared memory. A part is the upper or the lower half of the patch. In the first phase a lane's
// pixels lie in part lane / kRound, and in the second it sums part lane % kLanesPerLayer.
// The spare columns keep the lanes of the second phase on different banks.
template <int C>
struct Desk {
  SharePair shares[kWarpSize][kRound + 1];  // by the lane that reads them
  Upstream<C> upstream[kLanesPerLayer][kPixelsPerPart + 1];
  Layer<C> layers[kWarpSize];
  PatchIterator<-1>::Queue queue;
};

template <int Count>
__device__ void total_over_parts(float (&sums)[Count]) {
#pragma unroll
  for (int stride = 1; stride < kLanesPerLayer; stride *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kFullMask, sum, stride);
  }
}

// The lanes of a layer take turns, so that each instruction adds to neighbouring floats.
template <int Count, class Sum>
__device__ void add_by_turns(const Sum& to, size_t at, const float (&sums)[Count], int count, int part) {
#pragma unroll
  for (int first = 0; first < Count; first += kLanesPerLayer) {
    float mine = sums[first];
#pragma unroll
    for (int k = 1; k < kLanesPerLayer && first + k < Count; ++k) mine = part == k ? sums[first + k] : mine;
    if (first + part < count && mine != 0.f) to.add(at + first + part, mine);
  }
}

template <int C>
struct LayerSums {
  float moments[kMoments] = {}, values[C + 1] = {};

  __device__ LayerSums(const Desk<C>& desk, int part) {
#pragma unroll
    for (int row = 0; row < kRowsPerLane; ++row) {
      float one = 0.f, x = 0.f, xx = 0.f;
#pragma unroll
      for (int pair = 0; pair < kLanesPerRow; ++pair) {
        const SharePair shares = desk.shares[lane_id()][row * kLanesPerRow + pair];
#pragma unroll
        for (int p = 0; p < kPixelsPerLane; ++p) {
          const int column = pair * kPixelsPerLane + p;
          const auto [h, weight] = shares.of[p];
          const float offset = kFirstOffset + column;
          one += h, x += h * offset, xx += h * (offset * offset);
          const Upstream<C> upstream = desk.upstream[part][row * kPatchSize + column];
#pragma unroll
          for (int k = 0; k <= C; ++k) values[k] += weight * upstream.values[k];
        }
      }
      const float y = kFirstOffset + part * kRowsPerLane + row;
      moments[kOne] += one, moments[kX] += x, moments[kXX] += xx;
      moments[kY] += one * y, moments[kXY] += x * y, moments[kYY] += one * (y * y);
    }
    total_over_parts(moments), total_over_parts(values);
  }
};

template <int C, class Sum>
__device__ void add_pulls(const Desk<C>& desk, const LocalConic& local_conic, int part, int item,
                          const Sum& pulls) {
  float sums[2] = {};
#pragma unroll 4
  for (int pair = 0; pair < kRound; ++pair) {
    const SharePair shares = desk.shares[lane_id()][pair];
    const float x = kFirstOffset + pair % kLanesPerRow * kPixelsPerLane;
    const float y = kFirstOffset + part * kRowsPerLane + pair / kLanesPerRow;
    local_conic.add_pull(x, y, shares.of[0].h, sums), local_conic.add_pull(x + 1.f, y, shares.of[1].h, sums);
  }
  total_over_parts(sums);
  if (item >= 0) add_by_turns(pulls, 2 * size_t(item), sums, 2, part);
}

// The two lanes add half each.
template <class Sum>
__device__ void add_splat(const Sum& splats, size_t item, const Splat& grad, int part) {
  static_assert(kLanesPerLayer == 2);
  const float4 half =
      part ? float4{grad.c, grad.log_opacity, grad.depth, 0.f} : float4{grad.x, grad.y, grad.a, grad.b};
  if (half.x != 0.f || half.y != 0.f || half.z != 0.f || half.w != 0.f) {
    splats.add(item * kSplatSize + part * kSplatSize / 2, half);
  }
}

template <int C, class Sum>
__global__ void __launch_bounds__(kBackwardWarps* kWarpSize)
    rasterize_bwd_kernel(RasterizeInputs in, ChannelRange channels, TileLists lists, RasterizeGradients grad,
                         Sum splats, Sum colors, Sum pulls) {
  constexpr int kUnrolled = C < kMaxPassChannels ? kRound : 1;
  __shared__ Desk<C> desks[kBackwardWarps];
  Desk<C>& desk = desks[threadIdx.x / kWarpSize];
  const Patch patch(in.grid);
  const int lane = lane_id(), image = patch.corner.image, color_shift = in.color_shift(image);
  const int begin = lists.starts[patch.tile];
  if (begin == lists.starts[patch.tile + 1]) return;

  using Pixel = Unblending<float, C>;
  Pixel pixels[kPixelsPerLane];
  int end = begin;
#pragma unroll
  for (int p = 0; p < kPixelsPerLane; ++p) {
    pixels[p] = patch.inside(in.grid, p) ? resume_pixel<C>(in, channels, image, patch.index(in.grid, p), grad)
                                         : Pixel::outside();
    end = vmax(end, decode_list_index(pixels[p].stop));
    Upstream<C>& upstream = desk.upstream[lane / kRound][lane % kRound * kPixelsPerLane + p];
#pragma unroll
    for (int k = 0; k <= C; ++k) upstream.values[k] = pixels[p].upstream[k];
  }

  PatchIterator<-1> walk(lists, begin, warp_max(end), patch.number, desk.queue);
  const float x[kPixelsPerLane] = {Patch::x(0), Patch::x(1)}, y = Patch::y();
  ListEntry entry;
  while (const int count = walk.next(entry)) {
    const float2 offset = patch.stage(in, channels, color_shift, entry, desk.layers);
    for (int first = 0; first < count; first += kRound) {
#pragma unroll kUnrolled
      for (int k = 0; k < kRound; ++k) {
        const Layer<C> layer = desk.layers[first + k];
        desk.shares[k * kLanesPerLayer + lane / kRound][lane % kRound] = {
            pixels[0].remove(layer, layer.local_conic.at(x[0], y)),
            pixels[1].remove(layer, layer.local_conic.at(x[1], y))};
      }
      __syncwarp();

      const int mine = first + lane / kLanesPerLayer, part = lane % kLanesPerLayer;
      const int item = warp_shuffle(entry.primitive, mine);
      const float dx = warp_shuffle(offset.x, mine), dy = warp_shuffle(offset.y, mine);
      const LocalConic local_conic = desk.layers[mine].local_conic;
      const LayerSums<C> sums(desk, part);
      if (pulls) add_pulls(desk, local_conic, part, item, pulls);
      if (item >= 0) {
        add_splat(splats, item, local_conic_vjp(local_conic, dx, dy, sums.moments, sums.values[C]), part);
        const size_t color = size_t(item + color_shift) * in.channels + channels.first;
        if (colors) add_by_turns(colors, color, sums.values, channels.count, part);
      }
      __syncwarp();
    }
  }
}

size_t color_values(const RasterizeInputs& in) {
  return size_t(in.grid.primitives()) / in.sharing * in.channels;
}

}  // namespace

template <>
size_t Rasterizer<Cuda>::backward_bytes(const RasterizeInputs& in, int) const {
  return accumulator_bytes(device, size_t(in.grid.primitives()) * (kSplatSize + 2) + color_values(in));
}

template <>
void Rasterizer<Cuda>::backward(const RasterizeInputs& in, void* scratch, const TileLists& lists,
                                const RasterizeGradients& grad) const {
  const Stream stream(device);
  const size_t items = in.grid.primitives();
  const AccumulatorArray splats(grad.splats, items), colors(grad.colors, grad.colors ? color_values(in) : 0),
      pulls(grad.pulls, grad.pulls ? 2 * items : 0);
  splats.clear(stream), colors.clear(stream), pulls.clear(stream);
  const auto add_to = [&]<class Sum>(Sum first, auto... others) {
    for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
      launch_patches(stream, rasterize_bwd_kernel<width(), Sum>, kBackwardWarps, in.grid, in, channels, lists,
                     grad, first, others...);
    });
  };
  with_accumulators(device, scratch, add_to, splats, colors, pulls);
}

}  // namespace rk::gaussians3d
